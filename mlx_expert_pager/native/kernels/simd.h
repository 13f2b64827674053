// The compiler's vectors at this instruction set's width, and the few operations that they lack.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define MEP_ISA avx512
#define MEP_LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define MEP_ISA avx2
#define MEP_LANES 8
#else
#include <arm_neon.h>
#define MEP_ISA neon
#define MEP_LANES 4
#endif

#define MEP_INLINE __attribute__((always_inline))

namespace mep::MEP_ISA {

constexpr Index kLanes = MEP_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Four = float __attribute__((vector_size(16)));

// `fma` is spelled out, and the compiler is told to fuse nothing itself, so that two loops with the
// same arithmetic round alike. `permute` uses only as many bits of an index as it needs.
#if MEP_LANES == 16
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats permute(Floats v, Words index) { return _mm512_permutexvar_ps((__m512i)index, v); }
inline Words widen(Halves h) { return (Words)_mm512_cvtepu16_epi32((__m256i)h); }
inline Floats from_f16(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
inline Halves to_f16(Floats v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif MEP_LANES == 8
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats permute(Floats v, Words index) { return _mm256_permutevar8x32_ps(v, (__m256i)index); }
inline Words widen(Halves h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
inline Floats from_f16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
inline Halves to_f16(Floats v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#else
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats permute(Floats v, Words index) {
  return (Floats)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)((index & 3) * 0x04040404 + 0x03020100));
}
inline Words widen(Halves h) { return vmovl_u16(h); }
inline Floats from_f16(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
inline Halves to_f16(Floats v) { return (Halves)vcvt_f16_f32(v); }
#endif

// Calls `body` with 0, 1, ... as compile-time constants.
template <int kCount, class Body>
MEP_INLINE inline void unrolled(const Body& body) {
  [&]<int... i>(std::integer_sequence<int, i...>) MEP_INLINE {
    (body(std::integral_constant<int, i>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// The vector whose lane i holds `value(i)`.
template <class Vector, class Value>
MEP_INLINE inline Vector by_lane(const Value& value) {
  return [&]<int... i>(std::integer_sequence<int, i...>) MEP_INLINE {
    return Vector{value(i)...};
  }(std::make_integer_sequence<int, sizeof(Vector) / 4>{});
}

// The vector whose lane i holds item `index(i)` of `a` and `b`, laid end to end.
template <class Vector, class Which>
MEP_INLINE inline Vector shuffle(Vector a, Vector b, Which /*index*/) {
  return [&]<int... i>(std::integer_sequence<int, i...>) MEP_INLINE {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Which{}(i)...);
#else
    return __builtin_shuffle(a, b, Ints{static_cast<int>(Which{}(i))...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Every other run of `kRun` items of `a` and then of `b`, starting at run `kFirst`.
template <int kFirst, int kRun = 1, class Vector>
MEP_INLINE inline Vector alternate(Vector a, Vector b) {
  return shuffle(a, b, [](int i) { return (i / kRun * 2 + kFirst) * kRun + i % kRun; });
}

// All of a vector's lanes, combined two at a time. Each lane gets the result.
template <int kApart = kLanes / 2, class Vector, class Combine>
MEP_INLINE inline Vector across(Vector v, const Combine& combine) {
  v = combine(v, shuffle(v, v, [](int i) { return i ^ kApart; }));
  if constexpr (kApart > 1) return across<kApart / 2>(v, combine);
  return v;
}

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
inline void store(void* to, Vector v) {
  std::memcpy(to, &v, sizeof v);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Ints max(Ints a, Ints b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
constexpr Index ceil_div(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index round_up(Index count, Index step) { return ceil_div(count, step) * step; }

// Sums fold a vector in halves. That gives the same bits however its lanes are rotated, so masked
// keys in front of a row's own change nothing.
inline Four fold(Floats v) {
  const auto part = [&](int first) { return by_lane<Four>([&](int i) { return v[first + i]; }); };
#if MEP_LANES == 16
  return (part(0) + part(8)) + (part(4) + part(12));
#elif MEP_LANES == 8
  return part(0) + part(4);
#else
  return part(0);
#endif
}

inline float sum(Floats v) {
  const Four four = fold(v);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// The sums of four vectors, for less than four calls of `sum` cost.
MEP_INLINE inline Four sums(const Floats* v) {
  const auto pair = [](Four a, Four b) {
    return Four{a[0], a[1], b[0], b[1]} + Four{a[2], a[3], b[2], b[3]};
  };
  const Four ab = pair(fold(v[0]), fold(v[1]));
  const Four cd = pair(fold(v[2]), fold(v[3]));
  return Four{ab[0], ab[2], cd[0], cd[2]} + Four{ab[1], ab[3], cd[1], cd[3]};
}

constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

// e^x as 2^n * e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's
// precision. It is exactly zero below the range of normal floats.
inline Floats exp(Floats x) {
  const Floats bounded = min(splat(88.F), max(splat(-87.F), x));
  const Floats shifted = fma(bounded, splat(1.44269504F), splat(kRounder));
  const Floats n = shifted - kRounder;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const Floats r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), bounded));
  Floats series = splat(1.F / 5040);
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F}) {
    series = fma(series, r, splat(term));
  }
  return x < -87.F ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// A small float whose sign is the top bit of `bits`, with its exponent and mantissa below that.
template <int kExponent, int kMantissa>
inline Floats from_minifloat(Words bits) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  constexpr std::uint32_t kMagnitude = ((1U << (kExponent + kMantissa)) - 1) << (23 - kMantissa);
  const auto normal = (Floats)(((bits >> (8 - kExponent)) & kMagnitude) + ((127U - kBias) << 23));
  // With a zero exponent there is no leading one, and then this second value is the smaller.
  const Floats subnormal = fma(normal, splat(2.F), splat(-2.F / (1 << kBias)));
  return (Floats)((Words)min(normal, subnormal) | (bits & 0x80000000));
}

template <Type kType>
inline Floats load_as_floats(const std::uint8_t* from) {
  if constexpr (kType == Type::f32) return load(from);
  if constexpr (kType == Type::f16) return from_f16(load<Halves>(from));
  if constexpr (kType == Type::bf16) return (Floats)(widen(load<Halves>(from)) << 16);
  const auto bytes = by_lane<Words>([&](int i) { return std::uint32_t{from[i]}; });
  if constexpr (kType == Type::e8m0) return max((Floats)(bytes << 23), splat(0x1p-127F));
  return from_minifloat<4, 3>(bytes << 24);
}

template <Type kType>
inline void store_as(std::uint8_t* to, Floats v) {
  if constexpr (kType == Type::f32) store(to, v);
  if constexpr (kType == Type::f16) store(to, to_f16(v));
  if constexpr (kType == Type::bf16) {
    const auto bits = (Words)v;
    const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const Words rounded = (bits & 0x7FFFFFFF) > 0x7F800000 ? Words{} + 0x7FC0 : nearest_even;
    store(to, __builtin_convertvector(rounded, Halves));
  }
}

template <Type kType>
MEP_INLINE inline void read_typed(Row row, Index count, float* to) {
  constexpr Index kSize = size_of(kType);
  Index i = 0;
  for (; row.step == 1 && i + kLanes <= count; i += kLanes) {
    store(to + i, load_as_floats<kType>(row.data + i * kSize));
  }
  for (; i < count; i += kLanes) {
    std::uint8_t items[sizeof(Floats)] = {};
    for (Index lane = 0; lane < std::min(kLanes, count - i); ++lane) {
      std::memcpy(items + lane * kSize, row.data + (i + lane) * row.step * kSize, kSize);
    }
    store(to + i, load_as_floats<kType>(items));
  }
}

// `count` items as floats. The rest of the last vector is written too, with zeros.
inline void read(Row row, Index count, float* to) {
  switch (row.type) {
    case Type::bf16:
      read_typed<Type::bf16>(row, count, to);
      break;
    case Type::f16:
      read_typed<Type::f16>(row, count, to);
      break;
    case Type::e8m0:
      read_typed<Type::e8m0>(row, count, to);
      break;
    case Type::e4m3:
      read_typed<Type::e4m3>(row, count, to);
      break;
    default:
      read_typed<Type::f32>(row, count, to);
  }
}

template <Type kType>
inline void write_typed(const float* from, Index count, std::uint8_t* to) {
  constexpr Index kSize = size_of(kType);
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store_as<kType>(to + i * kSize, load(from + i));
  if (i < count) {
    std::uint8_t items[sizeof(Floats)];
    store_as<kType>(items, load(from + i));
    std::memcpy(to + i * kSize, items, (count - i) * kSize);
  }
}

// Rounds `count` floats into a contiguous row. `from` must have room for a whole last vector.
inline void write(const float* from, Index count, Row row) {
  switch (row.type) {
    case Type::bf16:
      write_typed<Type::bf16>(from, count, row.data);
      break;
    case Type::f16:
      write_typed<Type::f16>(from, count, row.data);
      break;
    default:
      write_typed<Type::f32>(from, count, row.data);
  }
}

// The tile that products and attention are built from: a few rows against four columns. With AVX2
// its sums and operands take all sixteen registers.
constexpr int kTileRows = kLanes == 8 ? 3 : 4;
constexpr int kTileColumns = 4;

// Calls `body(first, count)` for each tile of `rows`, with `count` as a compile-time constant.
template <int kRows = kTileRows, class Body>
MEP_INLINE inline void for_row_tiles(Index rows, const Body& body) {
  Index first = 0;
  for (; first + kRows <= rows; first += kRows) body(first, std::integral_constant<int, kRows>{});
  unrolled<kRows - 1>([&](auto less) MEP_INLINE {
    if (rows - first == less + 1) body(first, std::integral_constant<int, less + 1>{});
  });
}

// Adds row r times column c to `totals[4 * r + c]`, lane by lane, over `width` floats.
template <int kRows>
MEP_INLINE inline void multiply_tile(const float* rows, Index row_stride, const float* columns,
                                     Index column_stride, Index width, Floats* totals) {
  for (Index k = 0; k < width; k += kLanes) {
    Floats x[kRows];
    unrolled<kRows>([&](auto r) MEP_INLINE { x[r] = load(rows + r * row_stride + k); });
    unrolled<kTileColumns>([&](auto c) MEP_INLINE {
      const Floats w = load(columns + c * column_stride + k);
      unrolled<kRows>([&](auto r) MEP_INLINE {
        totals[kTileColumns * r + c] = fma(w, x[r], totals[kTileColumns * r + c]);
      });
    });
  }
}

}  // namespace mep::MEP_ISA
