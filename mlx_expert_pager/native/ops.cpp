#include "ops.h"

#include <algorithm>
#include <stdexcept>

#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mep {
namespace {

std::vector<std::pair<std::string, const Kernels*>> runnable() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
    found.emplace_back("avx512", &avx512::kKernels);
  // Every processor that has these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("avx2", &avx2::kKernels);
  }
#else
  found.emplace_back("neon", &neon::kKernels);
#endif
  return found;
}

template <class... Arrays>
bool floats(const Arrays&... arrays) {
  const auto one = [](mx::Dtype t) {
    return t == mx::float32 || t == mx::float16 || t == mx::bfloat16;
  };
  return (one(arrays.dtype()) && ...);
}

bool among(int value, std::initializer_list<int> allowed) {
  return std::find(allowed.begin(), allowed.end(), value) != allowed.end();
}

Maybe only(std::vector<mx::array> outputs) {
  return outputs.empty() ? Maybe{} : std::move(outputs[0]);
}

mx::Shape with_last(mx::Shape shape, int last) {
  shape.back() = last;
  return shape;
}

// Stored weights pass as they are. `mx::contiguous` would copy one layer's slice of a pool.
Maybe stored(const Maybe& array) {
  if (!array || (array->status() != mx::array::unscheduled && array->flags().row_contiguous)) {
    return array;
  }
  return mx::contiguous(*array);
}

// The stored weights that `array` is a lazy transpose of, in its last two axes.
Maybe untransposed(const mx::array& array) {
  if (array.ndim() < 2 || !array.has_primitive() ||
      std::string_view(array.primitive().name()) != "Transpose") {
    return {};
  }
  // The class is not exported from MLX's library, so a checked cast would not link.
  const auto axes = static_cast<const mx::Transpose&>(array.primitive()).state();  // NOLINT
  const int last = static_cast<int>(axes.size()) - 1;
  const bool swapped = axes[last] == last - 1 && axes[last - 1] == last;
  const mx::array& weights = array.inputs()[0];
  return swapped && weights.status() != mx::array::unscheduled ? weights : Maybe{};
}

}  // namespace

std::vector<std::string> Ops::instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : runnable()) names.push_back(name);
  return names;
}

Ops::Ops(const std::string& instruction_set, int threads) : threads_(std::max(threads, 1)) {
  for (const auto& [name, kernels] : runnable()) {
    if (name == instruction_set) kernels_ = kernels;
  }
  if (kernels_ == nullptr) throw std::invalid_argument("This processor lacks " + instruction_set);
}

Maybe Ops::product(Array x, Array w, const Maybe& scales, const Maybe& biases, const Maybe& ids,
                   Product settings, mx::Dtype dtype) const {
  if (!floats(x) || w.ndim() != (ids ? 3 : 2) || x.ndim() < (ids ? 2 : 1) ||
      Index{x.shape(-1)} * settings.bits !=
          Index{w.shape(-1)} * 8 * static_cast<Index>(w.itemsize())) {
    return {};
  }
  mx::Shape shape = with_last(x.shape(), w.shape(-2));
  if (ids) {
    // Each matrix of x serves a run of ids: its axes are those of the ids, and then only ones.
    if (ids->ndim() != x.ndim() - 2 || !(ids->dtype() == mx::uint32 || ids->dtype() == mx::int32))
      return {};
    bool repeating = false;
    for (int axis = 0; axis < static_cast<int>(ids->ndim()); ++axis) {
      repeating |= x.shape(axis) != ids->shape(axis);
      if (repeating && x.shape(axis) != 1) return {};
      shape[axis] = ids->shape(axis);
    }
  }
  const Type bytes = settings.scales.type;
  return only(launch("FastProduct", {x, stored(w), stored(scales), stored(biases), ids},
                     {{shape, dtype}},
                     [ops = *this, bytes, format = settings.format, bits = settings.bits,
                      group_size = settings.group_size](const Tensors& t) {
                       Product p{t[0], t[1], t[2], t[3], t[4], t[5], format, bits, group_size};
                       if (format == Format::floating) p.scales.type = bytes;
                       ops.kernels_->product(p, ops.threads_);
                     }));
}

Maybe Ops::quantized_matmul(Array x, Array w, Array scales, const Maybe& biases, bool transpose,
                            Setting group_size, Setting bits, const std::string& mode) const {
  return gather_qmm(x, w, scales, biases, {}, {}, transpose, group_size, bits, mode, {}, false);
}

Maybe Ops::gather_qmm(Array x, Array w, Array scales, const Maybe& biases, const Maybe& lhs_indices,
                      const Maybe& rhs_indices, bool transpose, Setting group_size, Setting bits,
                      const std::string& mode, const Maybe& global_scale,
                      bool /*sorted_indices*/) const {
  if (lhs_indices || global_scale || !transpose || w.dtype() != mx::uint32 || w.ndim() < 2 ||
      x.ndim() < 1) {
    return {};
  }
  Product p{};
  mx::Dtype dtype = x.dtype();
  if (mode == "affine") {
    p.format = Format::affine;
    p.bits = bits.value_or(4);
    p.group_size = group_size.value_or(64);
    if (!biases || !floats(scales, *biases) || biases->shape() != scales.shape() ||
        !among(p.bits, {2, 3, 4, 5, 6, 8}) || !among(p.group_size, {32, 64, 128})) {
      return {};
    }
    dtype = mx::promote_types(dtype, mx::promote_types(scales.dtype(), biases->dtype()));
  } else {
    p.format = Format::floating;
    p.bits = mode == "mxfp8" ? 8 : 4;
    p.group_size = mode == "nvfp4" ? 16 : 32;
    p.scales.type = mode == "nvfp4" ? Type::e4m3 : Type::e8m0;
    if (!(mode == "mxfp4" || mode == "mxfp8" || mode == "nvfp4") || biases ||
        scales.dtype() != mx::uint8 || bits.value_or(p.bits) != p.bits ||
        group_size.value_or(p.group_size) != p.group_size) {
      return {};
    }
  }
  if (x.shape(-1) % p.group_size != 0 ||
      scales.shape() != with_last(w.shape(), x.shape(-1) / p.group_size)) {
    return {};
  }
  return product(x, w, scales, biases, rhs_indices, p, dtype);
}

Maybe Ops::matmul(Array a, Array b) const { return gather_mm(a, b, {}, {}, false); }

Maybe Ops::addmm(Array c, Array a, Array b) const {
  const bool is_bias = c.ndim() == 1 && b.ndim() == 2 && c.shape(0) == b.shape(1) && floats(c);
  const Maybe w = untransposed(b);
  if (!is_bias || !w || !floats(a, *w)) return {};
  Product p{};
  p.bits = static_cast<int>(8 * w->itemsize());
  p.group_size = 1;
  // The bias is added before the sum is rounded.
  const Maybe y = product(a, *w, {}, {}, {}, p, mx::float32);
  const mx::Dtype dtype = mx::promote_types(c.dtype(), mx::promote_types(a.dtype(), b.dtype()));
  return y ? mx::astype(mx::add(*y, c), dtype) : y;
}

Maybe Ops::gather_mm(Array a, Array b, const Maybe& lhs_indices, const Maybe& rhs_indices,
                     bool /*sorted_indices*/) const {
  const Maybe w = untransposed(b);
  if (lhs_indices || !w || !floats(a, *w)) return {};
  Product p{};
  p.bits = static_cast<int>(8 * w->itemsize());
  p.group_size = 1;
  return product(a, *w, {}, {}, rhs_indices, p, mx::promote_types(a.dtype(), w->dtype()));
}

Maybe Ops::attention(Array q, Array k, Array v, float scale, const Mask& mask, const Maybe& sinks,
                     int oldest) const {
  return floats(k, v) ? attend(q, {k}, {v}, scale, mask, sinks, 0, 0, oldest) : Maybe{};
}

Maybe Ops::quantized_attention(Array q, const Packed& k, const Packed& v, float scale,
                               const Mask& mask, int group_size, int bits) const {
  const auto valid = [&](const Packed& p) {
    return p.size() == 3 && p[0].dtype() == mx::uint32 && floats(p[1], p[2]) && p[1].ndim() == 4 &&
           p[1].shape() == p[2].shape() &&
           p[0].shape() == with_last(p[1].shape(), p[1].shape(3) * group_size * bits / 32);
  };
  if (!among(bits, {3, 4, 8}) || !among(group_size, {32, 64, 128}) || !valid(k) || !valid(v))
    return {};
  return attend(q, k, v, scale, mask, {}, group_size, bits);
}

Maybe Ops::attend(Array q, const Packed& k, const Packed& v, float scale, const Mask& mask,
                  const Maybe& sinks, int group_size, int bits, int oldest) const {
  const auto unpacked = [&](const Packed& p) {
    return bits == 0 ? p[0].shape() : with_last(p[1].shape(), p[1].shape(3) * group_size);
  };
  const mx::Shape keys = unpacked(k);
  const mx::Shape values = unpacked(v);
  const auto* mode = std::get_if<std::string>(&mask);
  if (!floats(q) || q.ndim() != 4 || keys.size() != 4 || values.size() != 4 || k[0].size() == 0 ||
      with_last(values, q.shape(3)) != keys || q.shape(0) != keys[0] || q.shape(1) % keys[1] != 0 ||
      (mode != nullptr && *mode != "causal") ||
      (sinks && (!floats(*sinks) || sinks->shape() != mx::Shape{q.shape(1)}))) {
    return {};
  }
  Maybe spread;
  if (const auto* given = std::get_if<mx::array>(&mask)) {
    if (!floats(*given) && given->dtype() != mx::bool_) return {};
    spread = mx::broadcast_to(*given, with_last(q.shape(), keys[2]));
  }
  const auto part = [](const Packed& p, size_t i) { return i < p.size() ? p[i] : Maybe{}; };
  const mx::Dtype stored = mx::promote_types(k.back().dtype(), v.back().dtype());
  const Maybe out = only(launch(
      "FastAttention",
      {q, k[0], v[0], spread, sinks, part(k, 1), part(k, 2), part(v, 1), part(v, 2)},
      {{{q.shape(0), q.shape(2), q.shape(1), values[3]}, mx::promote_types(q.dtype(), stored)}},
      [ops = *this, scale, causal = mode != nullptr, bits, group_size, oldest](const Tensors& t) {
        const Scaling of_keys{t[5], t[6]};
        const Scaling of_values{t[7], t[8]};
        ops.kernels_->attention({t[0], t[1], t[2], t[3], t[4], t[9], scale, causal, bits,
                                 group_size, of_keys, of_values, oldest},
                                ops.threads_);
      }));
  return out ? mx::swapaxes(*out, 1, 2) : out;
}

std::optional<std::pair<mx::array, mx::array>> Ops::gated_delta(Array q, Array k, Array v, Array g,
                                                                Array beta, Array state,
                                                                const Maybe& mask) const {
  if (mask || !floats(q, k, v, g, beta) || k.ndim() != 4 || v.ndim() != 4 || k.size() == 0)
    return {};
  const mx::Shape heads{k.shape(0), k.shape(1), v.shape(2)};
  const mx::Shape by_key = with_last(v.shape(), k.shape(3));
  if (q.shape() != k.shape() || v.shape(0) != k.shape(0) || v.shape(1) != k.shape(1) ||
      v.shape(2) % k.shape(2) != 0 || k.shape(3) % 16 != 0 || v.shape(3) % 16 != 0 ||
      beta.shape() != heads || (g.shape() != heads && g.shape() != by_key) ||
      state.dtype() != mx::float32 ||
      state.shape() != mx::Shape{k.shape(0), v.shape(2), v.shape(3), k.shape(3)}) {
    return {};
  }
  const auto out = launch(
      "FastGatedDelta",
      {q, k, v, g.ndim() == 3 ? mx::expand_dims(g, 3) : g, mx::expand_dims(beta, 3), state},
      {{v.shape(), q.dtype()}, {state.shape(), mx::float32, 5}}, [ops = *this](const Tensors& t) {
        ops.kernels_->gated_delta({t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]}, ops.threads_);
      });
  if (out.empty()) return {};
  return std::pair{out[0], out[1]};
}

Maybe Ops::rope(Array x, int dims, bool traditional, std::optional<float> base, float scale,
                const std::variant<int, mx::array>& offset, const Maybe& freqs) const {
  const int* number = std::get_if<int>(&offset);
  const mx::array offsets = number != nullptr ? mx::array(*number) : std::get<mx::array>(offset);
  if (!floats(x) || x.ndim() < 3 || dims <= 0 || dims % 2 != 0 || dims > x.shape(-1) ||
      base.has_value() == freqs.has_value() || offsets.dtype() != mx::int32 || offsets.ndim() > 1 ||
      !among(static_cast<int>(offsets.size()), {1, x.shape(0)}) ||
      (freqs && (!floats(*freqs) || freqs->shape() != mx::Shape{dims / 2}))) {
    return {};
  }
  return only(launch("FastRope", {x, offsets, freqs}, {{x.shape(), x.dtype()}},
                     [=, ops = *this](const Tensors& t) {
                       ops.kernels_->rope(
                           {t[0], t[1], t[2], t[3], dims, traditional, base.value_or(1), scale},
                           ops.threads_);
                     }));
}

Maybe Ops::rms_norm(Array x, const Maybe& weight, float eps) const {
  if (!floats(x) || x.ndim() < 1 ||
      (weight && (!floats(*weight) || weight->shape() != mx::Shape{x.shape(-1)}))) {
    return {};
  }
  const mx::Dtype dtype = weight ? mx::promote_types(x.dtype(), weight->dtype()) : x.dtype();
  return only(launch("FastRmsNorm", {x, weight}, {{x.shape(), dtype}},
                     [ops = *this, eps](const Tensors& t) {
                       ops.kernels_->rms_norm(t[0], t[1], eps, t[2], ops.threads_);
                     }));
}

Maybe Ops::swiglu(Array gate, Array x) const {
  if (!floats(gate, x) || gate.shape() != x.shape()) return {};
  return only(launch(
      "FastSwiglu", {gate, x}, {{x.shape(), mx::promote_types(gate.dtype(), x.dtype())}},
      [ops = *this](const Tensors& t) { ops.kernels_->swiglu(t[0], t[1], t[2], ops.threads_); }));
}

Maybe Ops::conv1d(Array x, Array weight, int stride, int padding, int dilation, int groups) const {
  if (!floats(x, weight) || x.ndim() != 3 || weight.ndim() != 3 || stride != 1 || padding != 0 ||
      dilation != 1 || groups != x.shape(2) ||
      weight.shape() != mx::Shape{groups, weight.shape(1), 1} || x.shape(1) < weight.shape(1)) {
    return {};
  }
  const mx::Shape shape{x.shape(0), x.shape(1) - weight.shape(1) + 1, groups};
  return only(launch("FastConv", {x, weight},
                     {{shape, mx::promote_types(x.dtype(), weight.dtype())}},
                     [ops = *this](const Tensors& t) {
                       ops.kernels_->depthwise_conv(t[0], t[1], t[2], ops.threads_);
                     }));
}

}  // namespace mep
