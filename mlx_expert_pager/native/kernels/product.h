// x @ weights.T, for one matrix or with a matrix chosen for each row.
#pragma once

#include <numeric>
#include <stdexcept>
#include <vector>

#include "floating.h"
#include "integer.h"

namespace mep::MEP_ISA {

constexpr Index kBatchFloats = Index{80} * 1024;  // Of activations; they should stay in L2.
constexpr Index kMaxBatchRows = 96;
constexpr Index kLeastWork = 65536;  // Multiplications that are worth handing to another thread.
constexpr Index kItemsPerThread = 16;

// The rows of the output in the order of their matrices, cut into batches that share one.
struct Batches {
  struct Batch {
    Index matrix, first, count;
  };
  std::vector<Index> rows;
  std::vector<Batch> all;

  Batches(const Product& p, Index most, Index tile_rows) : rows(p.out.rows()) {
    std::iota(rows.begin(), rows.end(), 0);
    const auto total = static_cast<Index>(rows.size());
    std::vector<std::uint32_t> matrix(total);
    if (p.ids.data != nullptr) {
      const Index each = total / (p.ids.rows() * p.ids.width());
      for (Index row = 0; row < total; ++row) {
        const Index id = row / each;
        matrix[row] =
            load<std::uint32_t>(p.ids.row(id / p.ids.width()).from(id % p.ids.width()).data);
        if (matrix[row] >= p.weights.shape[0]) throw std::out_of_range("No matrix has this index.");
      }
      std::sort(rows.begin(), rows.end(), [&](Index a, Index b) { return matrix[a] < matrix[b]; });
    }
    for (Index first = 0, end = 0; first < total; first = end) {
      while (end < total && matrix[rows[end]] == matrix[rows[first]]) ++end;
      const Index even = round_up(ceil_div(end - first, ceil_div(end - first, most)), tile_rows);
      for (Index at = first; at < end; at += even) {
        all.push_back({matrix[rows[first]], at, std::min(even, end - at)});
      }
    }
  }
};

template <class Multiplier>
void product_of(const Product& p, int threads) {
  constexpr Index kRows = Multiplier::kRows;
  const Index width = p.x.width();
  const Index columns = p.out.width();
  const Index fitting = std::min(kBatchFloats / width, kMaxBatchRows) / kRows * kRows;
  const Index most = std::max(fitting, kRows);
  const Batches batches(p, most, kRows);
  const auto count = static_cast<Index>(batches.all.size());
  // Where batches are few, their columns are shared out as well.
  const Index items =
      std::min(threads * kItemsPerThread, p.out.rows() * columns * width / kLeastWork);
  const Index span =
      round_up(ceil_div(columns, std::max(items / count, Index{1})), Multiplier::kColumns);
  const Index spans = ceil_div(columns, span);
  parallel(items > 1 ? threads : 1, count * spans, [&](Items& work) {
    Multiplier multiplier(p, std::min(most, p.out.rows()));
    for (Index item = 0, taken = -1; work.next(item);) {
      const auto& batch = batches.all[item / spans];
      if (std::exchange(taken, item / spans) != item / spans) {
        multiplier.take(&batches.rows[batch.first], batch.count);
      }
      const Index begin = item % spans * span;
      multiplier.multiply(batch.matrix, begin, std::min(begin + span, columns));
    }
  });
}

template <class Weights>
void float_product(const Product& p, int threads) {
  product_of<FloatMultiplier<Weights>>(p, threads);
}

// A result in float32 would show the rounding of the activations. One in 16 bits hides it.
template <int kBits>
void affine_product(const Product& p, int threads) {
  const bool precise = p.out.type == Type::f32;
  (precise ? float_product<Affine<kBits>> : product_of<IntegerMultiplier<kBits>>)(p, threads);
}

inline void product(const Product& p, int threads) {
  const auto choose = [&]() -> void (*)(const Product&, int) {
    if (p.format == Format::dense) {
      if (p.weights.type == Type::f32) return float_product<Dense<Type::f32>>;
      if (p.weights.type == Type::f16) return float_product<Dense<Type::f16>>;
      return float_product<Dense<Type::bf16>>;
    }
    if (p.format == Format::floating) {
      return p.bits == 4 ? float_product<Minifloat<4>> : float_product<Minifloat<8>>;
    }
    switch (p.bits) {
      case 2:
        return affine_product<2>;
      case 3:
        return affine_product<3>;
      case 4:
        return affine_product<4>;
      case 5:
        return affine_product<5>;
      case 6:
        return affine_product<6>;
      default:
        return affine_product<8>;
    }
  };
  choose()(p, threads);
}

}  // namespace mep::MEP_ISA
