// The threads that help with a kernel, and each thread's scratch memory.
#pragma once

#include <atomic>

#include "kernels.h"

namespace mep {

// Hands out each of `count` items once. A thread that arrives late, because Python or a reader had
// its core, just gets fewer.
class Items {
 public:
  explicit Items(Index count) : count_(count) {}

  bool next(Index& item) { return (item = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  std::atomic<Index> next_{0};
  Index count_;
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
