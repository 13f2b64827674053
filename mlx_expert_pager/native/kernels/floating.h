// The product in float32, for every format of weights.
//
// A lone row multiplies the weights as they are decoded. Several rows of one matrix share a tile of
// decoded weights instead. Both add the same products in the same order, so they agree bit for bit.
#pragma once

#include <bit>

#include "formats.h"
#include "threads.h"

namespace mep::MEP_ISA {

constexpr Index kTileDepth = 512;  // Four decoded columns of this length stay in L1.
constexpr Index kPanel = 16;       // Columns whose scales are converted together.
constexpr Index kPrefetchBytes = 4096;

// A slice of every row of a batch, against the same slice of four decoded columns.
struct Slice {
  const float* x;
  Index stride, rows;
  const float* tile;
  Index depth;
  float* partial;  // Sums wait here between slices, lane by lane.
  bool resumes;
  float* out;  // Given with the last slice.
};

// Not inlined: it is the same for every format.
__attribute__((noinline)) inline void multiply_rows(const Slice s) {
  for_row_tiles(s.rows, [&](Index first, auto rows) MEP_INLINE {
    constexpr int kSums = decltype(rows)::value * kTileColumns;
    float* partial = s.partial + first * kTileColumns * kLanes;
    Floats totals[kSums];
    unrolled<kSums>(
        [&](auto i) MEP_INLINE { totals[i] = s.resumes ? load(partial + i * kLanes) : Floats{}; });
    multiply_tile<rows>(s.x + first * s.stride, s.stride, s.tile, kTileDepth, s.depth, totals);
    if (s.out == nullptr) {
      unrolled<kSums>([&](auto i) MEP_INLINE { store(partial + i * kLanes, totals[i]); });
      return;
    }
    unrolled<rows>([&](auto r) MEP_INLINE {
      store(s.out + (first + r) * kPanel, sums(totals + r * kTileColumns));
    });
  });
}

// One thread's part in a product.
template <class Weights>
class FloatMultiplier {
 public:
  static constexpr Index kRows = kTileRows, kColumns = kPanel;
  static constexpr Index kBlock = kLanes * Weights::kRun;
  static constexpr Index kBlockBytes = kBlock * Weights::kBits / 8;

  FloatMultiplier(const Product& p, Index most_rows)
      : p_(p),
        width_(p.x.width()),
        padded_(round_up(width_, kBlock)),
        // Rows a power of two apart would compete for the same cache lines.
        stride_(padded_ + 16),
        row_bytes_(width_ * Weights::kBits / 8),
        groups_(p.format == Format::dense ? 0 : width_ / p.group_size),
        group_shift_(std::countr_zero(static_cast<unsigned>(p.group_size))),
        // A block is loaded as a whole vector, which near a row's end would pass it.
        whole_blocks_(std::max(Index{0}, row_bytes_ - Index{sizeof(Words)} + kBlockBytes) /
                      kBlockBytes),
        group_of_lane_(by_lane<Words>([](unsigned i) { return i * Weights::kRun; }) >>
                       group_shift_) {
    const Index scales = round_up(kPanel * groups_, 16) + 32;
    const Index partial = most_rows * kTileColumns * kLanes;
    x_ = scratch((most_rows + 1) * stride_ + 2 * scales + kTileColumns * kTileDepth +
                 most_rows * kPanel + partial);
    plain_ = x_ + most_rows * stride_;
    scales_ = plain_ + stride_;
    biases_ = scales_ + scales;
    tile_ = biases_ + scales;
    out_ = tile_ + kTileColumns * kTileDepth;
    partial_ = out_ + most_rows * kPanel;
  }

  // Take the activations for these rows of the output, in the order in which weights decode.
  void take(const Index* rows, Index count) {
    rows_ = rows;
    count_ = count;
    std::fill(plain_ + width_, plain_ + padded_, 0.F);
    for (Index r = 0; r < count; ++r) {
      read(p_.activations(rows[r]), width_, plain_);
      for (Index k = 0; k < padded_; k += kBlock) {
        Floats v[Weights::kRun];
        unrolled<Weights::kRun>([&](auto j) MEP_INLINE { v[j] = load(plain_ + k + j * kLanes); });
        deal(v);
        unrolled<Weights::kRun>([&](auto j)
                                    MEP_INLINE { store(x_ + r * stride_ + k + j * kLanes, v[j]); });
      }
    }
  }

  void multiply(Index matrix, Index begin, Index end) {
    const Index columns = p_.out.width();
    for (Index first = begin; first < end; first += kPanel) {
      const Index count = std::min(kPanel, end - first);
      const Index row = matrix * columns + first;
      read_groups(p_.scales, row, count, scales_);
      read_groups(p_.biases, row, count, biases_);
      for (Index c = 0; c < count; c += kTileColumns) {
        Column tile[kTileColumns];
        for (int i = 0; i < kTileColumns; ++i) {
          const Index column = std::min(c + i, count - 1);  // Past the end, the last one again.
          tile[i] = {p_.weights.data + (row + column) * row_bytes_, scales_ + column * groups_,
                     biases_ + column * groups_};
        }
        count_ == 1 ? one_row(tile, out_ + c) : many_rows(tile, out_ + c);
      }
      for (Index r = 0; r < count_; ++r) {
        write(out_ + r * kPanel, count,
              Row{p_.out.data, p_.out.type, 1}.from(rows_[r] * columns + first));
      }
    }
  }

 private:
  struct Column {
    const std::uint8_t* weights;
    const float* scales;
    const float* biases;
  };

  struct Block {
    Words bits;
    Floats scale, bias;
  };

  // Item i of the vectors goes to vector i % kRun, by parting evens from odds again and again.
  MEP_INLINE static void deal(Floats* v) {
    constexpr int kHalf = Weights::kRun / 2;
    unrolled<std::countr_zero(unsigned{Weights::kRun})>([&](auto) MEP_INLINE {
      Floats old[Weights::kRun];
      unrolled<Weights::kRun>([&](auto j) MEP_INLINE { old[j] = v[j]; });
      unrolled<kHalf>([&](auto j) MEP_INLINE {
        v[j] = alternate<0>(old[2 * j], old[2 * j + 1]);
        v[kHalf + j] = alternate<1>(old[2 * j], old[2 * j + 1]);
      });
    });
  }

  void read_groups(const Tensor& from, Index row, Index count, float* to) const {
    if (from.data == nullptr) return;
    const Row first = Row{from.data, from.type, 1}.from(row * groups_);
    read(first, count * groups_, to);
    for (Index at = 0; at < count * groups_ * size_of(from.type); at += 64) {
      __builtin_prefetch(first.from(count * groups_).data + at);
    }
  }

  MEP_INLINE Floats of_block(const float* groups, Index block) const {
    return permute(load(groups + (block * kBlock >> group_shift_)), group_of_lane_);
  }

  MEP_INLINE Block whole_block(const Column& column, Index block) const {
    const std::uint8_t* from = column.weights + block * kBlockBytes;
    __builtin_prefetch(from + prefetch_);
    return {Weights::block(from), of_block(column.scales, block), of_block(column.biases, block)};
  }

  // Lanes past the row's end decode to zero.
  Block last_block(const Column& column, Index block) const {
    std::uint8_t bytes[sizeof(Words)] = {};
    const Index offset = block * kBlockBytes;
    std::memcpy(bytes, column.weights + offset, std::min(kBlockBytes, row_bytes_ - offset));
    const auto starts = by_lane<Ints>([](int i) { return i * Weights::kRun; });
    const auto inside = starts < static_cast<int>(width_ - block * kBlock);
    return {Weights::block(bytes), inside ? of_block(column.scales, block) : Floats{},
            inside ? of_block(column.biases, block) : Floats{}};
  }

  template <int j>
  MEP_INLINE static Floats decode(const Block& block) {
    return Weights::template weights<j>(block.bits, block.scale, block.bias);
  }

  void one_row(const Column* tile, float* out) const {
    Floats totals[kTileColumns] = {};
    const auto add = [&](Index block, const auto& fetch) MEP_INLINE {
      // Two columns at a time: enough to hide a sum's latency, and few enough for the registers.
      unrolled<kTileColumns / 2>([&](auto pair) MEP_INLINE {
        const Block a = fetch(tile[2 * pair]);
        const Block b = fetch(tile[2 * pair + 1]);
        unrolled<Weights::kRun>([&](auto j) MEP_INLINE {
          const Floats x = load(x_ + block * kBlock + j * kLanes);
          totals[2 * pair] = fma(decode<j>(a), x, totals[2 * pair]);
          totals[2 * pair + 1] = fma(decode<j>(b), x, totals[2 * pair + 1]);
        });
      });
    };
    Index block = 0;
    for (; block < whole_blocks_; ++block) {
      add(block, [&](const Column& column) MEP_INLINE { return whole_block(column, block); });
    }
    for (; block * kBlock < padded_; ++block) {
      add(block, [&](const Column& column) MEP_INLINE { return last_block(column, block); });
    }
    store(out, sums(totals));
  }

  void many_rows(const Column* tile, float* out) const {
    for (Index start = 0; start < padded_; start += kTileDepth) {
      const Index depth = std::min(kTileDepth, padded_ - start);
      for (int c = 0; c < kTileColumns; ++c) {
        for (Index k = 0; k < depth; k += kBlock) {
          const Index at = (start + k) / kBlock;
          const Block block =
              at < whole_blocks_ ? whole_block(tile[c], at) : last_block(tile[c], at);
          float* to = tile_ + c * kTileDepth + k;
          unrolled<Weights::kRun>([&](auto j)
                                      MEP_INLINE { store(to + j * kLanes, decode<j>(block)); });
        }
      }
      multiply_rows({x_ + start, stride_, count_, tile_, depth, partial_, start > 0,
                     start + depth == padded_ ? out : nullptr});
    }
  }

  const Product& p_;
  const Index width_, padded_, stride_, row_bytes_, groups_;
  const int group_shift_;
  const Index whole_blocks_;
  const Index prefetch_ = std::max(kPrefetchBytes, row_bytes_ * 2 * kTileColumns);
  const Words group_of_lane_;
  float *x_, *plain_, *scales_, *biases_, *tile_, *out_, *partial_;  // Parts of the scratch memory.
  const Index* rows_ = nullptr;
  Index count_ = 0;
};

}  // namespace mep::MEP_ISA
