// The Python module.
#include <nanobind/nanobind.h>

#include "mlx/array.h"

namespace nb = nanobind;

void bind_pager(nb::module_& module);
void bind_ops(nb::module_& module);

NB_MODULE(_native, module) {  // NOLINT
  module.attr("MLX_VERSION") = MEP_MLX_VERSION;
  // It raises TypeError if these bindings and MLX's don't recognise each other's arrays.
  module.def("accept", [](const mlx::core::array& /*array*/) {});
  bind_pager(module);
#ifdef MEP_CPU_KERNELS
  bind_ops(module);
#else
  module.def("instruction_sets", [] { return nb::list(); });
#endif
}
