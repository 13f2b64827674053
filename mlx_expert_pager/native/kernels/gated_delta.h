// The recurrence of Qwen3-Next's and Qwen3.5's linear attention. For each token and each row s of a
// head's state:  s *= decay;  s += key * beta * (value - s . key);  out = s . query.
#pragma once

#include "simd.h"
#include "threads.h"

namespace mep::MEP_ISA {

// One token through four rows of the state, whose sums overlap. Returns their outputs.
inline Four delta_step(float* state, Index width, const float* query, const float* key,
                       const float* decay, Four values, float beta) {
  Floats totals[4] = {};
  for (Index k = 0; k < width; k += kLanes) {
    unrolled<4>([&](auto r) MEP_INLINE {
      const Floats decayed = load(state + r * width + k) * load(decay + k);
      store(state + r * width + k, decayed);
      totals[r] = fma(decayed, load(key + k), totals[r]);
    });
  }
  const Four delta = (values - sums(totals)) * beta;
  Floats outputs[4] = {};
  for (Index k = 0; k < width; k += kLanes) {
    unrolled<4>([&](auto r) MEP_INLINE {
      const Floats updated = fma(load(key + k), splat(delta[int{r}]), load(state + r * width + k));
      store(state + r * width + k, updated);
      outputs[r] = fma(updated, load(query + k), outputs[r]);
    });
  }
  return sums(outputs);
}

// Both widths are multiples of 16, and both states are float32.
inline void gated_delta(const GatedDelta& g, int threads) {
  const Index tokens = g.keys.shape[1];
  const Index heads = g.values.shape[2];
  const Index shared = heads / g.keys.shape[2];
  const Index width = g.keys.width();
  const Index rows = g.values.width();
  parallel(threads, g.values.shape[0] * heads, [&](Items& work) {
    float* query = scratch(3 * width + 2 * rows + kLanes);
    float* key = query + width;
    float* decay = key + width;
    float* values = decay + width;
    float* out = values + rows;
    float* beta = out + rows;
    for (Index item = 0; work.next(item);) {
      auto* state = reinterpret_cast<float*>(g.next_state.row(item * rows).data);
      for (Index r = 0; r < rows && g.state.data != g.next_state.data; ++r) {
        read(g.state.row(item * rows + r), width, state + r * width);
      }
      for (Index token = 0; token < tokens; ++token) {
        const Index at = (item / heads * tokens + token) * heads + item % heads;
        read(g.queries.row(at / shared), width, query);
        read(g.keys.row(at / shared), width, key);
        read(g.values.row(at), rows, values);
        read(g.beta.row(at), 1, beta);
        read(g.decay.row(at), g.decay.width(), decay);
        if (g.decay.width() == 1) std::fill(decay + 1, decay + width, decay[0]);
        for (Index r = 0; r < rows; r += 4) {
          store(out + r, delta_step(state + r * width, width, query, key, decay,
                                    load<Four>(values + r), *beta));
        }
        write(out, rows, g.out.row(at));
      }
    }
  });
}

}  // namespace mep::MEP_ISA
