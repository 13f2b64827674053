// Rows of a quantised KV cache, as floats in their own order.
#pragma once

#include "simd.h"

namespace mep::MEP_ISA {

// A row's first item, in every lane.
inline Floats splat_first(Row row) {
  if (row.type == Type::f32) return splat(load<float>(row.data));
  const Halves item = Halves{} + load<std::uint16_t>(row.data);
  return row.type == Type::f16 ? from_f16(item) : (Floats)(widen(item) << 16);
}

// A vector of integers from item `first` on. Neighbouring lanes shift copies of the same bits.
template <int kBits>
MEP_INLINE inline Floats integers_at(Row words, Index first) {
  constexpr int kRun = kBits == 8 || kLanes == 4 ? 4 : 8;
  const auto word = [&](Index i) -> std::uint64_t {
    return load<std::uint32_t>(words.from(i).data);
  };
  const auto lanes = by_lane<Words>([](unsigned lane) { return lane; });
  Words runs{};
  unrolled<kLanes / kRun>([&](auto run) MEP_INLINE {
    const Index bit = (first + run * kRun) * kBits;
    const bool straddles = 32 % kBits != 0 && (bit & 31) + Index{kRun} * kBits > 32;
    const std::uint64_t bits = word(bit >> 5) | (straddles ? word((bit >> 5) + 1) << 32 : 0);
    const Words copies = Words{} + static_cast<std::uint32_t>(bits >> (bit & 31));
    runs = lanes / kRun == unsigned{run} ? copies : runs;
  });
  return __builtin_convertvector((Ints)((runs >> (lanes % kRun * kBits)) & ((1U << kBits) - 1)),
                                 Floats);
}

// `count` items, which are whole groups.
template <int kBits>
MEP_INLINE inline void unpack(Row words, Row scales, Row biases, Index group_size, Index count,
                              float* to) {
  for (Index group = 0, item = 0; item < count; ++group) {
    const Floats scale = splat_first(scales.from(group));
    const Floats bias = splat_first(biases.from(group));
    for (const Index end = item + group_size; item < end; item += kLanes) {
      store(to + item, fma(integers_at<kBits>(words, item), scale, bias));
    }
  }
}

}  // namespace mep::MEP_ISA
