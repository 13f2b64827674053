// softmax(queries @ keys.T) @ values.
//
// A row's scores are all kept until its largest is known. Rescaling as keys go by would need less
// memory, but then the rounding would depend on where a chunk or a window starts.
#pragma once

#include <limits>

#include "simd.h"
#include "threads.h"
#include "unpack.h"

namespace mep::MEP_ISA {

constexpr Index kScoreFloats = Index{128} * 1024;
constexpr Index kMaxQueryRows = 48;
constexpr Index kKeyTile = 16;  // Keys or values that are converted to floats together.
constexpr float kMasked = -std::numeric_limits<float>::infinity();

// One thread's part in attention. The query heads that share a key head are taken together, as the
// rows (token 0, head 0), (token 0, head 1), and so on.
class Attender {
 public:
  Attender(const Attention& a, Index most_rows)
      : a_(a),
        shared_(a.queries.shape[1] / a.keys.shape[1]),
        tokens_(a.queries.shape[2]),
        keys_(a.keys.shape[2]),
        key_width_(round_up(a.queries.width(), kLanes)),
        value_width_(round_up(a.out.width(), kTileColumns * kLanes)),
        stride_(round_up(keys_, kKeyTile) + kKeyTile) {
    const Index tile = kKeyTile * std::max(key_width_, value_width_);
    queries_ = scratch(most_rows * (key_width_ + value_width_ + stride_) + tile + stride_);
    out_ = queries_ + most_rows * key_width_;
    scores_ = out_ + most_rows * value_width_;
    tile_ = scores_ + most_rows * stride_;
    added_ = tile_ + tile;
  }

  // `head` counts key heads through the whole batch.
  void attend(Index head, Index first, Index count) {
    head_ = head;
    first_ = first;
    count_ = count;
    for (Index r = 0; r < count; ++r) {
      read(a_.queries.row(query(r)), a_.queries.width(), queries_ + r * key_width_);
    }
    find_visible_keys();
    score();
    std::array<float, kMaxQueryRows> totals{};
    for (Index r = 0; r < count; ++r) totals[r] = exponentiate(r);
    weigh_values();
    const Index heads = a_.queries.shape[1];
    for (Index r = 0; r < count; ++r) {
      float* out = out_ + r * value_width_;
      for (Index d = 0; d < value_width_; d += kLanes) store(out + d, load(out + d) / totals[r]);
      const Index batch = query_head(r) / heads;
      write(out, a_.out.width(),
            a_.out.row((batch * tokens_ + token(r)) * heads + query_head(r) % heads));
    }
  }

 private:
  [[nodiscard]] Index token(Index r) const { return (first_ + r) / shared_; }
  [[nodiscard]] Index query_head(Index r) const { return head_ * shared_ + (first_ + r) % shared_; }
  [[nodiscard]] Index query(Index r) const { return query_head(r) * tokens_ + token(r); }

  [[nodiscard]] Index causal_end(Index r) const {
    return a_.causal ? std::max(Index{0}, keys_ - tokens_ + token(r) + 1) : keys_;
  }

  // Keys that none of these rows sees are skipped, which halves causal prefill.
  void find_visible_keys() {
    begin_ = 0;
    end_ = causal_end(count_ - 1);
    if (a_.mask.data == nullptr || a_.mask.type != Type::boolean) return;
    begin_ = keys_;
    end_ = 0;
    for (Index r = 0; r < count_; ++r) {
      const Row mask = a_.mask.row(query(r));
      Index low = 0;
      Index high = keys_;
      while (low < begin_ && mask.data[low * mask.step] == 0) ++low;
      while (high > end_ && mask.data[(high - 1) * mask.step] == 0) --high;
      begin_ = low;
      end_ = high;
    }
    begin_ = std::min(begin_, end_) / kKeyTile * kKeyTile;
  }

  // A tile's keys or values from `first` on, and zeros past the last that is visible.
  void read_tile(const Tensor& from, const Scaling& scaling, Index first, Index width) {
    if (a_.bits == 3) return unpack_tile<3>(from, scaling, first, width);
    if (a_.bits == 4) return unpack_tile<4>(from, scaling, first, width);
    if (a_.bits == 8) return unpack_tile<8>(from, scaling, first, width);
    if (from.type == Type::bf16) return convert_tile<Type::bf16>(from, first, width);
    if (from.type == Type::f16) return convert_tile<Type::f16>(from, first, width);
    convert_tile<Type::f32>(from, first, width);
  }

  template <Type kType>
  void convert_tile(const Tensor& from, Index first, Index width) {
    const Index items = from.width(), step = from.strides[2] * size_of(kType);
    const Index visible = std::min(kKeyTile, end_ - first), place = (first + a_.oldest) % keys_;
    const Index before_wrap = keys_ - place;
    Row row = from.row(head_ * keys_ + place);
    float* to = tile_;
    for (Index i = 0; i < visible; ++i, row.data += step, to += width) {
      if (i == before_wrap) row = from.row(head_ * keys_);
      read_typed<kType>(row, items, to);
      for (Index at = 0; at < items * size_of(kType); at += 64) {
        __builtin_prefetch(row.data + 2 * kKeyTile * step + at);
      }
    }
    std::fill_n(to, (kKeyTile - visible) * width, 0.F);
  }

  template <int kBits>
  void unpack_tile(const Tensor& from, const Scaling& scaling, Index first, Index width) {
    const Index at = head_ * keys_ + first;
    Row words = from.row(at);
    Row scales = scaling.scales.row(at);
    Row biases = scaling.biases.row(at);
    for (Index i = 0; i < kKeyTile; ++i) {
      const Index count = first + i < end_ ? from.width() * 32 / kBits : 0;
      unpack<kBits>(words, scales, biases, a_.group_size, count, tile_ + i * width);
      std::fill(tile_ + i * width + count, tile_ + (i + 1) * width, 0.F);
      words.data += from.strides[2] * size_of(words.type);
      scales.data += scaling.scales.strides[2] * size_of(scales.type);
      biases.data += scaling.biases.strides[2] * size_of(biases.type);
    }
  }

  void score() {
    for (Index key = begin_; key < end_; key += kKeyTile) {
      read_tile(a_.keys, a_.key_scaling, key, key_width_);
      for_row_tiles(count_, [&](Index first, auto rows) MEP_INLINE {
        for (Index c = 0; c < kKeyTile; c += kTileColumns) {
          Floats totals[decltype(rows)::value * kTileColumns] = {};
          multiply_tile<rows>(queries_ + first * key_width_, key_width_, tile_ + c * key_width_,
                              key_width_, key_width_, totals);
          unrolled<rows>([&](auto r) MEP_INLINE {
            store(scores_ + (first + r) * stride_ + key + c,
                  sums(totals + r * kTileColumns) * a_.scale);
          });
        }
      });
    }
  }

  void apply_mask(Index r, float* scores) {
    const Index end = std::clamp(causal_end(r), begin_, end_);
    std::fill(scores + end, scores + round_up(end_, kKeyTile), kMasked);
    if (a_.mask.data == nullptr) return;
    const Row mask = a_.mask.row(query(r));
    if (mask.type == Type::boolean) {
      for (Index key = begin_; key < end; ++key) {
        scores[key] = mask.data[key * mask.step] != 0 ? scores[key] : kMasked;
      }
      return;
    }
    read(mask, end, added_);
    for (Index key = 0; key < end; key += kLanes) {
      store(scores + key, load(scores + key) + load(added_ + key));
    }
  }

  // Turns a row's scores into weights, and returns what they add up to.
  float exponentiate(Index r) {
    float* scores = scores_ + r * stride_;
    apply_mask(r, scores);
    // A sink is one more score, whose value is zero.
    float sink[kLanes] = {kMasked};
    if (a_.sinks.data != nullptr) {
      read(a_.sinks.row(0).from(query_head(r) % a_.queries.shape[1]), 1, sink);
    }
    Floats most = splat(std::max(sink[0], std::numeric_limits<float>::lowest()));
    for (Index key = begin_; key < end_; key += kLanes) most = max(most, load(scores + key));
    float largest = most[0];
    for (Index lane = 1; lane < kLanes; ++lane) largest = std::max(largest, float{most[lane]});
    Floats total{};
    for (Index key = begin_; key < round_up(end_, kKeyTile); key += kLanes) {
      const Floats weight = exp(load(scores + key) - largest);
      store(scores + key, weight);
      total += weight;
    }
    // A row that sees nothing, as padding does, comes out as zeros.
    return std::max(sum(total) + exp(splat(sink[0] - largest))[0], 1.F);
  }

  void weigh_values() {
    std::fill_n(out_, count_ * value_width_, 0.F);
    for (Index key = begin_; key < end_; key += kKeyTile) {
      read_tile(a_.values, a_.value_scaling, key, value_width_);
      for_row_tiles(count_, [&](Index first, auto rows) MEP_INLINE {
        for (Index d = 0; d < value_width_; d += kTileColumns * kLanes) {
          weigh_tile<rows>(scores_ + first * stride_ + key, tile_ + d,
                           out_ + first * value_width_ + d);
        }
      });
    }
  }

  template <int kRows>
  MEP_INLINE void weigh_tile(const float* weights, const float* values, float* out) const {
    const auto place = [&](int i) {
      return out + i / kTileColumns * value_width_ + i % kTileColumns * kLanes;
    };
    Floats totals[kRows * kTileColumns];
    unrolled<kRows * kTileColumns>([&](auto i) MEP_INLINE { totals[i] = load(place(i)); });
    for (Index key = 0; key < kKeyTile; ++key) {
      unrolled<kTileColumns>([&](auto c) MEP_INLINE {
        const Floats value = load(values + key * value_width_ + c * kLanes);
        unrolled<kRows>([&](auto r) MEP_INLINE {
          Floats& total = totals[r * kTileColumns + c];
          total = fma(splat(weights[r * stride_ + key]), value, total);
        });
      });
    }
    unrolled<kRows * kTileColumns>([&](auto i) MEP_INLINE { store(place(i), totals[i]); });
  }

  const Attention& a_;
  const Index shared_, tokens_, keys_, key_width_, value_width_, stride_;
  float *queries_, *out_, *scores_, *tile_, *added_;  // Parts of the scratch memory.
  Index head_ = 0, first_ = 0, count_ = 0;
  Index begin_ = 0, end_ = 0;  // The keys that some row sees.
};

inline void attention(const Attention& a, int threads) {
  const Index heads = a.keys.shape[0] * a.keys.shape[1];
  const Index rows = a.queries.rows() / heads;
  const Index fitting = std::clamp(kScoreFloats / a.keys.shape[2], Index{12}, kMaxQueryRows);
  const Index most = std::min(fitting, ceil_div(rows, ceil_div(threads, heads)));
  const Index batches = ceil_div(rows, most);
  const bool worth_sharing = a.queries.rows() * a.keys.shape[2] >= 512;
  parallel(worth_sharing ? threads : 1, heads * batches, [&](Items& work) {
    Attender attender(a, most);
    for (Index item = 0; work.next(item);) {
      const Index first = item % batches * most;
      attender.attend(item / batches, first, std::min(most, rows - first));
    }
  });
}

}  // namespace mep::MEP_ISA
