// What a gate does to the experts' scores. placement/policy.py explains them.
#pragma once

#include <span>
#include <vector>

namespace mep::pager {

struct ScoreUpdate {
  double decay = 1;
  std::vector<double> gains;  // One for each use.
};

// Views of the policy's arrays. Python may rewrite the last two at any time.
struct Scores {
  std::span<double> score;  // By key, and then that of an empty slot. The lowest is evicted.
  std::size_t experts;      // Of a layer.
  const float* prior;       // By key: what a score decays to.
  const float* affinity;    // By key: what a use adds to each score of its layer. Null for LRU.

  void apply(const ScoreUpdate& update, std::size_t layer, const std::vector<int>& keys) const {
    if (affinity == nullptr) {
      for (std::size_t i = 0; i < keys.size(); ++i) score[keys[i]] = update.gains.at(i);
      return;
    }
    double* row = &score[layer * experts];
    for (std::size_t e = 0; e < experts; ++e) {
      row[e] = (update.decay * row[e]) + ((1 - update.decay) * prior[(layer * experts) + e]);
    }
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const float* added = affinity + (keys[i] * experts);
      const double gain = update.gains.at(i);
      for (std::size_t e = 0; e < experts; ++e) row[e] += gain * added[e];
    }
  }
};

}  // namespace mep::pager
