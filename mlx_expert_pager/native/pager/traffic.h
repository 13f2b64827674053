// How many reads are running, and whether this disk gains from running more. It is
// storage/traffic.py again, which explains it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <vector>

namespace mep::pager {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline double seconds_since(Time time) {
  return std::chrono::duration<double>(Clock::now() - time).count();
}

inline Time after(Time time, double seconds) {
  return time + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// Used under the read queue's lock.
class Traffic {
 public:
  // With no size, a read says nothing of the disk, and nor does its stretch.
  void enter(std::int64_t bytes, int parts) {
    if (running_++ == 0) stretch_ = {Clock::now()};
    stretch_.reads += parts;
    stretch_.bytes += bytes;
    stretch_.telling = stretch_.telling && bytes > 0;
  }

  void leave() {
    if (--running_ > 0 || !stretch_.telling) return;
    auto& costs = stretch_.reads == 1 ? alone_ : together_;
    costs.push_back(seconds_since(stretch_.began) / static_cast<double>(stretch_.bytes));
    if (costs.size() > kSamples) costs.pop_front();
    parallel_ = !alone_.empty() && !together_.empty() && median(together_) < kGain * median(alone_);
  }

  [[nodiscard]] int running() const { return running_; }
  [[nodiscard]] bool parallel() const { return parallel_; }

 private:
  static constexpr std::size_t kSamples = 15;
  static constexpr double kGain = 0.75;

  static double median(const std::deque<double>& costs) {
    std::vector<double> sorted(costs.begin(), costs.end());
    std::sort(sorted.begin(), sorted.end());
    return sorted[sorted.size() / 2];
  }

  struct Stretch {
    Time began;
    int reads = 0;
    std::int64_t bytes = 0;
    bool telling = true;
  } stretch_;
  std::deque<double> alone_, together_;  // Seconds a byte.
  int running_ = 0;
  bool parallel_ = false;
};

}  // namespace mep::pager
