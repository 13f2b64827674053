// The threads that help with a kernel, and each thread's scratch memory.
#pragma once

#include <atomic>
#include <span>

#include "kernels.h"

namespace mep {

// A run of items that one thread starts on. Neighbours stay together, so that what a kernel
// prefetches is used by the same core.
struct alignas(64) Share {
  std::atomic<Index> next;
  Index end;
};

// One thread's items: those of its own share, and then what is left of the others. A thread that
// arrives late, because Python or a reader had its core, just gets fewer.
class Items {
 public:
  Items(std::span<Share> shares, std::size_t own) : shares_(shares), own_(own) {}

  bool next(Index& item) {
    for (; emptied_ < shares_.size(); ++emptied_) {
      Share& share = shares_[(own_ + emptied_) % shares_.size()];
      item = share.next.fetch_add(1, std::memory_order_relaxed);
      if (item < share.end) return true;
    }
    return false;
  }

 private:
  std::span<Share> shares_;
  std::size_t own_, emptied_ = 0;
};

void run_on_threads(int threads, void (*call)(const void*, Items&), const void* work, Index count);

// Calls `work(items)` on this thread and on up to `threads - 1` others, and waits for them all.
template <class Work>
void parallel(int threads, Index count, const Work& work) {
  const auto call = [](const void* held, Items& items) {
    (*static_cast<const Work*>(held))(items);
  };
  run_on_threads(threads, call, &work, count);
}

// Room for `count` floats, aligned for any vector. It is good until this thread asks again.
float* scratch(Index count);

}  // namespace mep
