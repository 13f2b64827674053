// Light kernels. MLX's CPU build makes each of them out of many scalar operations, whose overhead
// adds up to more than the products cost.
#pragma once

#include <cmath>

#include "simd.h"
#include "threads.h"

namespace mep::MEP_ISA {

// Calls `body(row, memory)` for each row, after `prepare(memory)` once on each thread.
template <class Prepare, class Body>
void for_rows(int threads, Index rows, Index width, Index floats, const Prepare& prepare,
              const Body& body) {
  constexpr Index kLeastItems = 16384;  // Fewer aren't worth handing to another thread.
  const Index step = ceil_div(kLeastItems, width);
  parallel(threads, ceil_div(rows, step), [&](Items& work) {
    float* memory = scratch(floats);
    prepare(memory);
    for (Index item = 0; work.next(item);) {
      for (Index row = item * step; row < std::min(rows, (item + 1) * step); ++row)
        body(row, memory);
    }
  });
}

inline void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out,
                     int threads) {
  const Index width = x.width();
  const Index padded = round_up(width, kLanes);
  const auto prepare = [&](float* weights) {
    std::fill_n(weights, padded, 1.F);
    if (weight.data != nullptr) read(weight.row(0), width, weights);
  };
  for_rows(threads, x.rows(), width, 2 * padded, prepare, [&](Index row, float* weights) {
    float* values = weights + padded;
    read(x.row(row), width, values);
    Floats squares{};
    for (Index i = 0; i < width; i += kLanes)
      squares = fma(load(values + i), load(values + i), squares);
    const float scale = 1 / std::sqrt(sum(squares) / static_cast<float>(width) + eps);
    for (Index i = 0; i < width; i += kLanes)
      store(values + i, load(values + i) * scale * load(weights + i));
    write(values, width, out.row(row));
  });
}

inline void swiglu(const Tensor& gate, const Tensor& x, const Tensor& out, int threads) {
  const Index width = x.width();
  const Index padded = round_up(width, kLanes);
  for_rows(
      threads, x.rows(), width, 2 * padded, [](float*) {},
      [&](Index row, float* gates) {
        float* values = gates + padded;
        read(gate.row(row), width, gates);
        read(x.row(row), width, values);
        for (Index i = 0; i < width; i += kLanes) {
          const Floats g = load(gates + i);
          store(values + i, g / (1 + exp(-g)) * load(values + i));
        }
        write(values, width, out.row(row));
      });
}

inline void rope(const Rope& r, int threads) {
  const Index width = r.x.width();
  const Index padded = round_up(width, kLanes);
  const Index pairs = r.dims / 2;
  const Index tokens = r.x.shape[r.x.axes - 2];
  const Index heads = r.x.rows() / (r.x.shape[0] * tokens);
  const auto prepare = [&](float* rates) {
    if (r.periods.data != nullptr) read(r.periods.row(0), pairs, rates);
    for (Index i = 0; i < pairs; ++i) {
      const double exponent = -static_cast<double>(i) / static_cast<double>(pairs);
      rates[i] =
          r.periods.data ? 1 / rates[i] : static_cast<float>(std::pow(double{r.base}, exponent));
    }
  };
  // A row here is one token of one batch, whose heads all turn by the same angles.
  for_rows(threads, r.x.shape[0] * tokens, heads * width, 4 * padded, prepare,
           [&](Index at, float* rates) {
             float* cosines = rates + padded;
             float* sines = cosines + padded;
             float* values = sines + padded;
             const Index batch = at / tokens;
             const auto offset =
                 load<std::int32_t>(r.offsets.row(0).from(r.offsets.width() > 1 ? batch : 0).data);
             const float position = static_cast<float>(offset + at % tokens) * r.scale;
             for (Index i = 0; i < pairs; ++i) {
               cosines[i] = std::cos(position * rates[i]);
               sines[i] = std::sin(position * rates[i]);
             }
             const auto turn = [&](Index i, float& a, float& b) {
               a = std::exchange(b, a * sines[i] + b * cosines[i]) * -sines[i] + a * cosines[i];
             };
             for (Index head = 0; head < heads; ++head) {
               const Index row = (batch * heads + head) * tokens + at % tokens;
               read(r.x.row(row), width, values);
               for (Index i = 0; r.traditional && i < pairs; ++i)
                 turn(i, values[2 * i], values[2 * i + 1]);
               for (Index i = 0; !r.traditional && i < pairs; ++i)
                 turn(i, values[i], values[pairs + i]);
               write(values, width, r.out.row(row));
             }
           });
}

inline void depthwise_conv(const Tensor& x, const Tensor& weight, const Tensor& out, int threads) {
  const Index width = x.width();
  const Index padded = round_up(width, kLanes);
  const Index taps = weight.shape[1];
  const auto prepare = [&](float* weights) {
    for (Index tap = 0; tap < taps; ++tap) {
      read({weight.row(tap).data, weight.type, weight.strides[0]}, width, weights + tap * padded);
    }
  };
  for_rows(
      threads, out.rows(), width, (taps + 2) * padded, prepare, [&](Index row, float* weights) {
        float* values = weights + taps * padded;
        float* totals = values + padded;
        std::fill_n(totals, padded, 0.F);
        for (Index tap = 0; tap < taps; ++tap) {
          read(x.row(row / out.shape[1] * x.shape[1] + row % out.shape[1] + tap), width, values);
          for (Index i = 0; i < width; i += kLanes) {
            store(totals + i,
                  fma(load(values + i), load(weights + tap * padded + i), load(totals + i)));
          }
        }
        write(totals, width, out.row(row));
      });
}

}  // namespace mep::MEP_ISA
