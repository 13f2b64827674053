// How many reads are running, and whether this disk gains from running more.
//
// It times each burst: a span in which reads run without a pause. The page cache and a disk with a
// deep queue serve several reads in the time of one. A disk that one read saturates does not, and
// there every guess delays whatever is asked for next.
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
  // A read with no size says nothing of the disk, and nor does one that fails. Their bursts don't
  // count.
  void enter(std::int64_t bytes, int parts, Time now) {
    if (running_++ == 0) burst_ = {now};
    burst_.reads += parts;
    burst_.bytes += bytes;
    burst_.counts = burst_.counts && bytes > 0;
  }

  void leave(bool failed, Time now) {
    burst_.counts = burst_.counts && !failed;
    if (--running_ > 0 || !burst_.counts) return;
    auto& costs = burst_.reads == 1 ? alone_ : together_;
    const std::chrono::duration<double> taken = now - burst_.began;
    costs.push_back(taken.count() / static_cast<double>(burst_.bytes));
    if (costs.size() > kSamples) costs.pop_front();
    parallel_ = !alone_.empty() && !together_.empty() && median(together_) < kGain * median(alone_);
  }

  [[nodiscard]] int running() const { return running_; }
  [[nodiscard]] bool parallel() const { return parallel_; }

 private:
  static constexpr std::size_t kSamples = 15;
  static constexpr double kGain =
      0.75;  // Reads that overlap take this share of their time alone, or less.

  static double median(const std::deque<double>& costs) {
    std::vector<double> sorted(costs.begin(), costs.end());
    std::sort(sorted.begin(), sorted.end());
    return sorted[sorted.size() / 2];
  }

  struct Burst {
    Time began;
    int reads = 0;
    std::int64_t bytes = 0;
    bool counts = true;
  } burst_;
  std::deque<double> alone_, together_;  // Seconds a byte.
  int running_ = 0;
  bool parallel_ = false;
};

}  // namespace mep::pager
