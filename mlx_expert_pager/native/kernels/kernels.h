// What the CPU kernels offer. They see plain memory, and know neither MLX nor Python.
//
// Every kernel but that of integer.h computes in float32 and rounds once, when it stores. Each
// output is summed by one thread in one fixed order, so it never depends on the other rows or on
// the number of threads.
#pragma once

#include <array>
#include <cstdint>

namespace mep {

using Index = std::int64_t;

// e8m0 and e4m3 are the one-byte scales of the mx and nv formats.
enum class Type : std::uint8_t { f32, f16, bf16, e8m0, e4m3, u32, boolean };

constexpr Index size_of(Type type) {
  if (type == Type::f32 || type == Type::u32) return 4;
  return type == Type::f16 || type == Type::bf16 ? 2 : 1;
}

// Items along a tensor's last axis, `step` items apart.
struct Row {
  std::uint8_t* data;
  Type type;
  Index step;

  [[nodiscard]] Row from(Index item) const {
    return {data + item * step * size_of(type), type, step};
  }
};

// A view of someone else's memory. With no data, it is an optional input that was left out.
struct Tensor {
  static constexpr int kMaxAxes = 8;

  std::uint8_t* data = nullptr;
  Type type = Type::f32;
  int axes = 0;
  std::array<Index, kMaxAxes> shape{};
  std::array<Index, kMaxAxes> strides{};  // In items.

  [[nodiscard]] Index width() const { return shape[axes - 1]; }

  [[nodiscard]] Index rows() const {
    Index count = 1;
    for (int axis = 0; axis < axes - 1; ++axis) count *= shape[axis];
    return count;
  }

  // Rows are numbered as if all axes but the last were flattened.
  [[nodiscard]] Row row(Index number) const {
    Index offset = 0;
    for (int axis = axes - 2; axis >= 0 && number != 0; --axis) {
      offset += number % shape[axis] * strides[axis];
      number /= shape[axis];
    }
    return {data + offset * size_of(type), type, strides[axes - 1]};
  }
};

enum class Format : std::uint8_t { dense, affine, floating };

// out = x @ weights.T. With `ids`, `weights` is a stack of matrices, and each row of `out` uses
// the one that its id names. All but `x` and `ids` are contiguous.
struct Product {
  Tensor x, weights, scales, biases, ids, out;
  Format format;
  int bits, group_size;

  // The row of `x` for a row of `out`. One row of `x` may serve several matrices in turn, and
  // with several rows for each id, so does that run of rows.
  [[nodiscard]] Row activations(Index row) const {
    const Index repeats = out.rows() / x.rows();
    const Index run = ids.data != nullptr ? out.rows() / (ids.rows() * ids.width()) : 1;
    return x.row(row / (run * repeats) * run + row % run);
  }
};

// What turns quantised keys or values, which are words of packed integers, into floats.
struct Scaling {
  Tensor scales, biases;
};

// Queries, keys and values are [batch, heads, tokens, width]. `out` is [batch, tokens, heads,
// width], which is how the next product wants it. `mask` is [batch, heads, queries, keys].
struct Attention {
  Tensor queries, keys, values, mask, sinks, out;
  float scale;
  bool causal;
  int bits = 0;  // 3, 4 or 8 if keys and values are quantised.
  int group_size = 0;
  Scaling key_scaling{}, value_scaling{};
  // A sliding window is a ring, which starts at this key. Summed from there, it rounds as it does
  // in prefill. Only with no mask and no quantisation.
  int oldest = 0;
};

// The gated delta rule. `state` is [batch, value heads, value width, key width], and may share its
// memory with `next_state`. The rest are [batch, tokens, heads, width]; `beta` is one wide, and
// `decay` is one wide or as wide as the keys.
struct GatedDelta {
  Tensor queries, keys, values, decay, beta, state, out, next_state;
};

// Rotary position embedding of [batch, ..., tokens, width], with one offset or one for each batch.
struct Rope {
  Tensor x, offsets, periods, out;
  int dims;
  bool traditional;
  float base, scale;
};

// One table for each instruction set. The last argument is the most threads to use.
struct Kernels {
  void (*product)(const Product&, int);
  void (*attention)(const Attention&, int);
  void (*gated_delta)(const GatedDelta&, int);
  void (*rope)(const Rope&, int);
  void (*rms_norm)(const Tensor& x, const Tensor& weight, float eps, const Tensor& out, int);
  void (*swiglu)(const Tensor& gate, const Tensor& x, const Tensor& out, int);
  // `x` is [batch, tokens, channels], and `weight` is [channels, taps, 1].
  void (*depthwise_conv)(const Tensor& x, const Tensor& weight, const Tensor& out, int);
};

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

}  // namespace mep
