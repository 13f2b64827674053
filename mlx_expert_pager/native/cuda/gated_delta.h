// The gated delta rule over a chunk of tokens, as one CUDA kernel. mlx-lm has such a kernel for
// Metal only, and elsewhere launches several for each token.
//
// MLX compiles this at run time: see backends/cuda_kernels.py.

namespace mep::cuda {

constexpr int kLanes = 32;

__device__ inline float warp_sum(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

// A warp keeps one row of one head's state in its registers, and rows never meet. A head has
// `kDecays` decays for each token: one, or one for each item of the key.
template <int kKeyHeads, int kHeads, int kKeySize, int kValueSize, int kDecays, class Query,
          class Key, class Value, class Decay, class Beta, class State, class End>
__device__ void gated_delta(int tokens, const Query* q, const Key* k, const Value* v,
                            const Decay* g, const Beta* beta, const State* start, Query* y,
                            End* end) {
  constexpr int kEach = (kKeySize + kLanes - 1) / kLanes;
  const int lane = threadIdx.x, row = (blockIdx.y * blockDim.y) + threadIdx.y;
  if (row >= kValueSize) return;
  const long batch = blockIdx.z / kHeads, head = blockIdx.z % kHeads;
  const long held = ((((batch * kHeads) + head) * kValueSize) + row) * kKeySize;

  float state[kEach] = {}, key[kEach] = {};
  for (int i = 0, at = lane; i < kEach; ++i, at += kLanes) {
    if (at < kKeySize) state[i] = static_cast<float>(start[held + at]);
  }
  for (long token = batch * tokens; token < (batch + 1) * tokens; ++token) {
    const long own = (token * kHeads) + head;
    const long shared = ((token * kKeyHeads) + (head / (kHeads / kKeyHeads))) * kKeySize;
    float recalled = 0, output = 0;
    for (int i = 0, at = lane; i < kEach; ++i, at += kLanes) {
      if (at >= kKeySize) continue;
      key[i] = static_cast<float>(k[shared + at]);
      state[i] *= static_cast<float>(g[(own * kDecays) + (at % kDecays)]);
      recalled += state[i] * key[i];
    }
    const float value = static_cast<float>(v[(own * kValueSize) + row]);
    const float change = (value - warp_sum(recalled)) * static_cast<float>(beta[own]);
    for (int i = 0, at = lane; i < kEach; ++i, at += kLanes) {
      if (at >= kKeySize) continue;
      state[i] += key[i] * change;
      output += state[i] * static_cast<float>(q[shared + at]);
    }
    output = warp_sum(output);
    if (lane == 0) y[(own * kValueSize) + row] = static_cast<Query>(output);
  }
  for (int i = 0, at = lane; i < kEach; ++i, at += kLanes) {
    if (at < kKeySize) end[held + at] = static_cast<End>(state[i]);
  }
}

}  // namespace mep::cuda
