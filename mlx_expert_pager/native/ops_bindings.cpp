// The CPU kernels as Python sees them. Names and defaults of the arguments are MLX's and mlx-lm's
// own.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ops.h"

namespace nb = nanobind;
using mep::Ops;
using nb::literals::operator""_a;

void bind_ops(nb::module_& module) {
  const auto none = nb::none();
  module.def("instruction_sets", &Ops::instruction_sets);
  nb::class_<Ops>(module, "Ops")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("quantized_matmul", &Ops::quantized_matmul, "x"_a, "w"_a, "scales"_a, "biases"_a = none,
           "transpose"_a = true, "group_size"_a = none, "bits"_a = none, "mode"_a = "affine")
      .def("gather_qmm", &Ops::gather_qmm, "x"_a, "w"_a, "scales"_a, "biases"_a = none,
           "lhs_indices"_a = none, "rhs_indices"_a = none, "transpose"_a = true,
           "group_size"_a = none, "bits"_a = none, "mode"_a = "affine", "global_scale"_a = none,
           "sorted_indices"_a = false)
      .def("matmul", &Ops::matmul)
      .def("addmm", &Ops::addmm)
      .def("gather_mm", &Ops::gather_mm, "a"_a, "b"_a, "lhs_indices"_a = none,
           "rhs_indices"_a = none, "sorted_indices"_a = false)
      .def("attention", &Ops::attention, "q"_a, "k"_a, "v"_a, "scale"_a, "mask"_a = none,
           "sinks"_a = none, "oldest"_a = 0)
      .def("quantized_attention", &Ops::quantized_attention, "queries"_a, "q_keys"_a, "q_values"_a,
           "scale"_a, "mask"_a = none, "group_size"_a = 64, "bits"_a = 8)
      .def("gated_delta", &Ops::gated_delta, "q"_a, "k"_a, "v"_a, "g"_a, "beta"_a, "state"_a,
           "mask"_a = none)
      .def("rope", &Ops::rope, "a"_a, "dims"_a, "traditional"_a, "base"_a.none(), "scale"_a,
           "offset"_a, "freqs"_a = none)
      .def("rms_norm", &Ops::rms_norm, "x"_a, "weight"_a.none(), "eps"_a)
      .def("swiglu", &Ops::swiglu)
      .def("conv1d", &Ops::conv1d, "input"_a, "weight"_a, "stride"_a = 1, "padding"_a = 0,
           "dilation"_a = 1, "groups"_a = 1);
}
