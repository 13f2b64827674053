// MLX's operations on our kernels. Each takes the arguments of the one it stands in for, and
// returns nothing when it doesn't cover them, which includes all that MLX would refuse.
#pragma once

#include <string>
#include <variant>

#include "primitive.h"

namespace mep {

class Ops {
 public:
  using Array = const mx::array&;
  using Setting = std::optional<int>;
  using Mask = std::variant<std::monostate, std::string, mx::array>;
  using Packed = std::vector<mx::array>;  // Words, scales and biases.

  // Those that this processor runs, fastest first.
  static std::vector<std::string> instruction_sets();

  Ops(const std::string& instruction_set, int threads);

  Maybe quantized_matmul(Array x, Array w, Array scales, const Maybe& biases, bool transpose,
                         Setting group_size, Setting bits, const std::string& mode) const;
  Maybe gather_qmm(Array x, Array w, Array scales, const Maybe& biases, const Maybe& lhs_indices,
                   const Maybe& rhs_indices, bool transpose, Setting group_size, Setting bits,
                   const std::string& mode, const Maybe& global_scale, bool sorted_indices) const;
  // These three cover `b` only where it is the transpose of stored weights, as in a linear layer.
  Maybe matmul(Array a, Array b) const;
  Maybe addmm(Array c, Array a, Array b) const;
  Maybe gather_mm(Array a, Array b, const Maybe& lhs_indices, const Maybe& rhs_indices,
                  bool sorted_indices) const;
  Maybe attention(Array q, Array k, Array v, float scale, const Mask& mask, const Maybe& sinks,
                  int oldest) const;
  Maybe quantized_attention(Array q, const Packed& k, const Packed& v, float scale,
                            const Mask& mask, int group_size, int bits) const;
  std::optional<std::pair<mx::array, mx::array>> gated_delta(Array q, Array k, Array v, Array g,
                                                             Array beta, Array state,
                                                             const Maybe& mask) const;
  Maybe rope(Array x, int dims, bool traditional, std::optional<float> base, float scale,
             const std::variant<int, mx::array>& offset, const Maybe& freqs) const;
  Maybe rms_norm(Array x, const Maybe& weight, float eps) const;
  Maybe swiglu(Array gate, Array x) const;
  Maybe conv1d(Array x, Array weight, int stride, int padding, int dilation, int groups) const;

 private:
  Maybe product(Array x, Array w, const Maybe& scales, const Maybe& biases, const Maybe& ids,
                Product settings, mx::Dtype dtype) const;
  // `k` and `v` are one array each, or three with `bits`.
  Maybe attend(Array q, const Packed& k, const Packed& v, float scale, const Mask& mask,
               const Maybe& sinks, int group_size, int bits, int oldest = 0) const;

  const Kernels* kernels_ = nullptr;
  int threads_;
};

}  // namespace mep
