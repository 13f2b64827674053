// The product of affine weights with activations that are rounded to 16-bit integers.
//
// Each group of activations gets a scale of its own, and its sum with the weights' integers is
// exact. Only the groups are added as floats, first to last. So a result is the same whichever loop
// made it, and on every instruction set.
//
// Activations, scales and biases are all of one 16-bit type.
// Each lane of a vector belongs to one column of the output, and holds two weights of it.
#pragma once

#include "simd.h"
#include "threads.h"

namespace mep::MEP_ISA {

// `add` multiplies each lane's two 16-bit integers by the pair at `x`, and adds both products.
struct PairSums {
#if MEP_LANES == 4
  int32x4_t low{}, high{};

  MEP_INLINE void add(Words weights, Words x) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)weights), vget_low_s16((int16x8_t)x));
    high = vmlal_high_s16(high, (int16x8_t)weights, (int16x8_t)x);
  }
  [[nodiscard]] MEP_INLINE Ints total() const { return vpaddq_s32(low, high); }
#else
  Ints sums{};

  MEP_INLINE void add(Words weights, Words x) {
#if MEP_LANES == 16
    sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#else
    sums += (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)x);
    asm("" : "+x"(sums));  // Or GCC reorders the additions, and runs out of registers.
#endif
  }
  [[nodiscard]] MEP_INLINE Ints total() const { return sums; }
#endif
};

// A pair in every lane.
MEP_INLINE inline Words repeated(const float* pair) { return Words{} + load<std::uint32_t>(pair); }

using Quad = std::uint32_t __attribute__((vector_size(16)));
using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));

// A vector of `quad(0)`, `quad(1)` and so on.
template <class Get>
MEP_INLINE inline Words join(const Get& quad) {
#if MEP_LANES == 4
  return quad(0);
#else
  const auto half = [&](int i) MEP_INLINE {
    return _mm256_inserti128_si256(_mm256_castsi128_si256((__m128i)quad(i)), (__m128i)quad(i + 1),
                                   1);
  };
#if MEP_LANES == 8
  return (Words)half(0);
#else
  return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(half(0)), half(2), 1);
#endif
#endif
}

// Within each quad: runs of `kRun` items from `a` and `b` in turn, out of their `kHalf`-th halves.
template <int kRun, int kHalf>
MEP_INLINE inline Words zip(Words a, Words b) {
  return shuffle(a, b, [](int i) {
    return (i / 4 * 4) + (2 * kHalf) + (i % 4 / (2 * kRun)) + (i % kRun) + (i / kRun % 2 * kLanes);
  });
}

// `out[k]` gets word k of each of kLanes rows, which are `stride` bytes apart.
template <int kWords>
MEP_INLINE inline void transpose(const std::uint8_t* rows, Index stride, Words* out) {
  if constexpr (kWords > 4) {
    transpose<4>(rows, stride, out);
    transpose<4>(rows + Index{4} * (kWords - 4), stride, out + kWords - 4);
  } else {
    Words v[4];
    unrolled<4>([&](auto j) MEP_INLINE {
      const std::uint8_t* first = rows + j * stride;
      asm("" : "+r"(first));  // Or GCC keeps every row's offset, and runs out of registers.
      v[j] = join([&](Index quad) MEP_INLINE {
        const std::uint8_t* row = first + 4 * quad * stride;
        if constexpr (kWords == 4) return load<Quad>(row);
        return by_lane<Quad>(
            [&](Index i) { return i < kWords ? load<std::uint32_t>(row + 4 * i) : 0; });
      });
    });
    const Words upper[] = {zip<1, 0>(v[0], v[1]), zip<1, 1>(v[0], v[1])};
    const Words lower[] = {zip<1, 0>(v[2], v[3]), zip<1, 1>(v[2], v[3])};
    unrolled<kWords>([&](auto k)
                         MEP_INLINE { out[k] = zip<2, k % 2>(upper[k / 2], lower[k / 2]); });
  }
}

// What one thread's part in such a product has in common at every width of the weights. A row is
// taken in units of 32 weights, which are whole words at every width and lie within one group.
class IntegerSums {
 public:
  static constexpr int kRows = 4, kVectors = 2;  // The sums that several rows keep in registers.
  static constexpr Index kColumns = kVectors * kLanes;

  IntegerSums(const Product& p, Index most_rows)
      : p_(p),
        width_(p.x.width()),
        row_bytes_(width_ * p.bits / 8),
        groups_(width_ / p.group_size),
        units_(p.group_size / kUnit) {
    const Index factors = round_up(groups_, 8) * kColumns;
    const Index pairs = most_rows * width_ / 2;
    const Index steps = round_up(most_rows * groups_ * 2, kLanes);
    pairs_ = scratch(pairs + steps + width_ + 2 * factors + most_rows * kColumns +
                     kColumns * row_bytes_ / 4 + kLanes);
    steps_ = pairs_ + pairs;
    plain_ = steps_ + steps;
    scales_ = plain_ + width_;
    biases_ = scales_ + factors;
    totals_ = biases_ + factors;
    padded_ = reinterpret_cast<std::uint8_t*>(totals_ + most_rows * kColumns);
  }

 protected:
  static constexpr Index kUnit = 32, kPairs = kUnit / 2;
  static constexpr Index kMostUnits = 4;              // Of a group.
  using Tile = Words[kMostUnits * kPairs][kVectors];  // One group of each column, decoded.

  [[nodiscard]] float* pairs(Index unit, Index r) const {
    return pairs_ + (unit * count_ + r) * kPairs;
  }

  // What 1 stands for in a group of activations, and then the sum of its integers.
  [[nodiscard]] float* steps(Index group, Index r) const {
    return steps_ + (group * count_ + r) * 2;
  }

  // The first `size` bytes of `whole`, where reading all of them could pass the end of an array.
  const std::uint8_t* padded(const std::uint8_t* from, Index size, Index whole) const {
    if (size == whole) return from;
    std::fill(std::copy_n(from, size, padded_), padded_ + whole, 0);
    return padded_;
  }

  // Scales or biases, as floats: those of all columns for one group, and then for the next.
  void read_groups(const Tensor& from, Index row, Index count, float* to) const {
    const Index stride = 2 * groups_, whole = (kColumns - 1) * stride + 2 * round_up(groups_, 8);
    const std::uint8_t* first = from.data + row * stride;
    for (Index at = 0; at < kColumns * stride; at += 64)
      __builtin_prefetch(first + 2 * kColumns * stride + at);
    first = padded(first, count * stride, whole);
    const bool is_f16 = from.type == Type::f16;
    for (Index column = 0; column < kColumns; column += kLanes) {
      for (Index group = 0; group < groups_; group += 8) {
        Words twos[4];
        transpose<4>(first + column * stride + 2 * group, stride, twos);
        unrolled<8>([&](auto i) MEP_INLINE {
          const Words top = i % 2 == 0 ? twos[i / 2] << 16 : twos[i / 2] & 0xFFFF0000;
          store(to + (group + i) * kColumns + column,
                is_f16 ? from_f16(__builtin_convertvector(top >> 16, Halves)) : (Floats)top);
        });
      }
    }
  }

  MEP_INLINE Floats add_group(Floats total, Ints sums, Index group, Index column,
                              const float* step) const {
    const Index at = group * kColumns + column;
    const Floats bias = load(biases_ + at) * step[1];
    return fma(fma(__builtin_convertvector(sums, Floats), load(scales_ + at), bias), splat(step[0]),
               total);
  }

  // Not inlined, so that it is compiled once.
  __attribute__((noinline)) void add_rows(const Tile& tile, Index group) const {
    for_row_tiles<kRows>(count_, [&](Index first, auto rows) MEP_INLINE {
      PairSums sums[decltype(rows)::value][kVectors];
      for (Index u = 0; u < units_; ++u) {
        const float* x = pairs(group * units_ + u, first);
#pragma GCC unroll 4
        for (Index j = 0; j < kPairs; ++j) {
          unrolled<rows>([&](auto r) MEP_INLINE {
            const Words pair = repeated(x + r * kPairs + j);
            unrolled<kVectors>([&](auto v)
                                   MEP_INLINE { sums[r][v].add(tile[u * kPairs + j][v], pair); });
          });
        }
      }
      unrolled<rows>([&](auto r) MEP_INLINE {
        unrolled<kVectors>([&](auto v) MEP_INLINE {
          float* total = totals_ + (first + r) * kColumns + v * kLanes;
          store(total, add_group(load(total), sums[r][v].total(), group, v * kLanes,
                                 steps(group, first + r)));
        });
      });
    });
  }

  const Product& p_;
  const Index width_, row_bytes_, groups_, units_;
  float *pairs_, *steps_, *plain_, *scales_, *biases_, *totals_;  // Parts of the scratch memory.
  std::uint8_t* padded_;
  const Index* rows_ = nullptr;
  Index count_ = 0;
};

// One thread's part in such a product.
template <int kBits>
class IntegerMultiplier : public IntegerSums {
 public:
  using IntegerSums::IntegerSums;

  // Round the activations for these rows of the output.
  void take(const Index* rows, Index count) {
    rows_ = rows;
    count_ = count;
    for (Index r = 0; r < count; ++r) {
      read(p_.activations(rows[r]), width_, plain_);
      for (Index group = 0; group < groups_; ++group) round_group(r, group);
    }
  }

  void multiply(Index matrix, Index begin, Index end) {
    const Index columns = p_.out.width();
    for (Index first = begin; first < end; first += kColumns) {
      const Index count = std::min(kColumns, end - first);
      const Index row = matrix * columns + first;
      read_groups(p_.scales, row, count, scales_);
      read_groups(p_.biases, row, count, biases_);
      const std::uint8_t* weights =
          padded(p_.weights.data + row * row_bytes_, count * row_bytes_, kColumns * row_bytes_);
      count_ == 1 ? one_row(weights) : many_rows(weights);
      for (Index r = 0; r < count_; ++r) {
        write(totals_ + r * kColumns, count,
              Row{p_.out.data, p_.out.type, 1}.from(rows_[r] * columns + first));
      }
    }
  }

 private:
  static constexpr Index kUnitBytes = Index{4} * kBits;
  // A pair's weights are so many apart, which puts them at the same bits of two halves of words.
  static constexpr int kApart = 16 % kBits == 0 ? 16 / kBits : 16;

  // A unit of each of kLanes columns.
  struct Unit {
    Words words[kBits];

    // The k-th 16 bits of the weights that come first in their pairs, and of those that come
    // second.
    [[nodiscard]] MEP_INLINE Shorts halves(int k) const {
      if constexpr (16 % kBits == 0) return (Shorts)words[k];
      const Words low = words[k / 2], high = words[(k + kBits) / 2];
      return (Shorts)((k % 2 == 0 ? low & 0xFFFF : low >> 16) |
                      ((k + kBits) % 2 == 0 ? high << 16 : high & 0xFFFF0000));
    }

    // The j-th pair.
    template <int j>
    [[nodiscard]] MEP_INLINE Words pair() const {
      constexpr int kHalf = j * kBits / 16, kShift = j * kBits % 16;
      constexpr std::uint16_t kMask = (1 << kBits) - 1;
      Shorts bits = halves(kHalf) >> kShift;
      if constexpr (kShift + kBits > 16) bits |= halves(kHalf + 1) << (16 - kShift);
      return (Words)(kShift + kBits == 16 ? bits : bits & kMask);
    }
  };

  // The columns are read side by side, which no processor foresees. So `ahead` goes through the
  // next ones' memory at the same pace.
  MEP_INLINE Unit load_unit(const std::uint8_t* from, const std::uint8_t*& ahead) const {
    unrolled<ceil_div(kLanes * kUnitBytes, 64)>(
        [&](auto i) MEP_INLINE { __builtin_prefetch(ahead + 64 * i); });
    ahead += kLanes * kUnitBytes;
    Unit unit;
    transpose<kBits>(from, row_bytes_, unit.words);
    return unit;
  }

  // The largest item becomes 32767. A NaN makes the step a NaN, and so every result too.
  MEP_INLINE void round_group(Index r, Index group) {
    constexpr float kLargest = 32767, kTiny = 0x1p-100F;
    const float* x = plain_ + group * p_.group_size;
    auto largest = (Ints)splat(kTiny);
    for (Index i = 0; i < p_.group_size; i += kLanes)
      largest = max(largest, load<Ints>(x + i) & 0x7FFFFFFF);
    const auto peak = (Floats)across(largest, [](Ints a, Ints b) { return max(a, b); });
    const Floats inverse = kLargest / peak;
    const auto rounded = [&](const float* from) MEP_INLINE {
      return (Words)fma(load(from), inverse, splat(kRounder)) - (Words)splat(kRounder);
    };
    Words sum{};
    for (Index unit = 0; unit < units_; ++unit, x += kUnit) {
      unrolled<kPairs / kLanes>([&](auto v) MEP_INLINE {
        constexpr int kRun = std::min<int>(kApart, kLanes);
        constexpr Index kPair = v * kLanes;
        const float* from = x + (kPair / kApart * 2 * kApart) + (kPair % kApart);
        const Words a = rounded(from), b = rounded(from + std::max<int>(kApart, kLanes));
        sum += a + b;
        store(pairs(group * units_ + unit, r) + kPair,
              (alternate<0, kRun>(a, b) & 0xFFFF) | (alternate<1, kRun>(a, b) << 16));
      });
    }
    float* step = steps(group, r);
    step[0] = peak[0] * (1 / kLargest);
    step[1] = static_cast<float>(
        static_cast<int>(across(sum, [](Words a, Words b) { return a + b; })[0]));
  }

  // One vector of columns at a time: more rows of a wide matrix would compete for the cache's sets.
  void one_row(const std::uint8_t* weights) const {
    for (Index column = 0; column < kColumns; column += kLanes) {
      const std::uint8_t* from = weights + column * row_bytes_;
      const std::uint8_t* ahead = from + kLanes * row_bytes_;
      const float* x = pairs_;
      Floats total{};
      for (Index group = 0; group < groups_; ++group) {
        PairSums sums[4];  // Several, because VNNI's additions are slow to finish.
        for (Index u = 0; u < units_; ++u, from += kUnitBytes, x += kPairs) {
          const Unit unit = load_unit(from, ahead);
          unrolled<kPairs>([&](auto j) MEP_INLINE {
            sums[j % 4].add(unit.template pair<j>(), repeated(x + j));
          });
        }
        const Ints sum = sums[0].total() + sums[1].total() + sums[2].total() + sums[3].total();
        total = add_group(total, sum, group, column, steps_ + 2 * group);
      }
      store(totals_ + column, total);
    }
  }

  // The rows share each group's decoded weights.
  void many_rows(const std::uint8_t* weights) const {
    std::fill_n(totals_, count_ * kColumns, 0.F);
    const std::uint8_t* ahead = weights + kColumns * row_bytes_;
    Tile tile;
    for (Index group = 0; group < groups_; ++group) {
      for (Index u = 0; u < units_; ++u, weights += kUnitBytes) {
        for (Index v = 0; v < kVectors; ++v) {
          const Unit unit = load_unit(weights + v * kLanes * row_bytes_, ahead);
          unrolled<kPairs>([&](auto j)
                               MEP_INLINE { tile[u * kPairs + j][v] = unit.template pair<j>(); });
        }
      }
      add_rows(tile, group);
    }
  }
};

}  // namespace mep::MEP_ISA
