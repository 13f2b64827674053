// How each format of weights turns into floats.
//
// A row is taken in blocks. Each lane of a vector gets a run of `kRun` neighbouring weights, which
// lies within one quantisation group, and `weights<j>` gives the j-th of every run. That needs no
// shuffling of the weights, because the activations are put in the same order once for each call.
#pragma once

#include "simd.h"

namespace mep::MEP_ISA {

template <Type kType>
struct Dense {
  static constexpr int kRun = 1;
  static constexpr int kBits = 8 * size_of(kType);

  static Words block(const std::uint8_t* from) { return (Words)load_as_floats<kType>(from); }

  template <int j>
  static Floats weights(Words block, Floats /*scale*/, Floats /*bias*/) {
    return (Floats)block;
  }
};

// Unsigned integers, packed from the lowest bit up, times a scale plus a bias.
template <int kWidth>
struct Affine {
  static constexpr int kBits = kWidth;
  static constexpr int kRun = kBits == 2 ? 16 : kBits <= 4 ? 8 : 4;

  static Words block(const std::uint8_t* from) {
    const auto words = load<Words>(from);
    constexpr int kRunBits = kRun * kBits;
    if constexpr (kRunBits == 32) return words;
    // A shorter run may straddle two words.
    const auto word = by_lane<Words>([](unsigned lane) { return lane * kRunBits / 32; });
    const auto shift = by_lane<Words>([](unsigned lane) { return lane * kRunBits % 32; });
    const auto low = (Words)permute((Floats)words, word);
    const auto high = (Words)permute((Floats)words, word + 1);
    return (low >> shift) | ((high << 1) << (31 - shift));
  }

  template <int j>
  static Floats weights(Words block, Floats scale, Floats bias) {
    const auto integers = (Ints)((block >> (j * kBits)) & ((1U << kBits) - 1));
    return fma(__builtin_convertvector(integers, Floats), scale, bias);
  }
};

// The e2m1 floats of mxfp4 and nvfp4, or the e4m3 floats of mxfp8, times a scale.
template <int kWidth>
struct Minifloat {
  static constexpr int kBits = kWidth;
  static constexpr int kRun = 32 / kBits;

  static Words block(const std::uint8_t* from) { return load<Words>(from); }

  template <int j>
  static Floats weights(Words block, Floats scale, Floats /*bias*/) {
    const Words top = block << (32 - (j + 1) * kBits);
    if constexpr (kBits == 8) return from_minifloat<4, 3>(top) * scale;
    if constexpr (kLanes < 8) return from_minifloat<2, 1>(top) * scale;
    // Wider vectors hold a table of all sixteen values, or of the eight that have no sign.
    const Floats table = from_minifloat<2, 1>(by_lane<Words>([](unsigned i) { return i << 28; }));
    const Floats found = permute(table, block >> (j * kBits));
    return (kLanes == 16 ? found : (Floats)((Words)found | (top & 0x80000000))) * scale;
  }
};

}  // namespace mep::MEP_ISA
