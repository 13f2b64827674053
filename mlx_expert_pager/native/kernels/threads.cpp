#include "threads.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace mep {
namespace {

// The kernels of one layer follow each other sooner than a sleeping thread wakes, so an idle helper
// keeps looking for this long. It yields as it looks: Python and the readers come first.
constexpr std::chrono::microseconds kPatience{300};

struct Job {
  void (*call)(const void*, Items&);
  const void* work;
  std::span<Share> shares;
  std::atomic<int> places;  // Helpers that may still join.
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void run(int share) {
    try {
      Items items(shares, share);
      call(work, items);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

// One for the process. Whoever holds `turn_` may start helpers and post a job.
class Pool {
 public:
  void run(Job& job) {
    // Another model's kernel has the helpers, and so the cores as well.
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) {
      job.run(0);
      return;
    }
    for (; helpers_ < job.places; ++helpers_) std::thread(&Pool::help, this).detach();
    job_ = &job;
    ++posted_;
    posted_.notify_all();
    job.run(0);
    job_ = nullptr;
    while (inside_ != 0) std::this_thread::yield();
  }

 private:
  void help() {
    for (int seen = 0;;) {
      const auto until = std::chrono::steady_clock::now() + kPatience;
      while (posted_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      posted_.wait(seen);
      seen = posted_;
      // Counted before the job is read, so that its owner can't return while it is in use.
      ++inside_;
      Job* job = job_;
      if (const int place = job != nullptr ? job->places-- : 0; place > 0) job->run(place);
      --inside_;
    }
  }

  std::mutex turn_;
  int helpers_ = 0;
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> posted_{0};
  std::atomic<int> inside_{0};
};

}  // namespace

void run_on_threads(int threads, void (*call)(const void*, Items&), const void* work, Index count) {
  static auto* const pool = new Pool;  // Never destroyed: its helpers sleep until the process ends.
  const Index parts = std::clamp<Index>(count, 1, threads);
  std::vector<Share> shares(parts);
  for (Index i = 0; i < parts; ++i) {
    shares[i].next = count * i / parts;
    shares[i].end = count * (i + 1) / parts;
  }
  Job job{call, work, shares, static_cast<int>(parts) - 1};
  if (job.places > 0) {
    pool->run(job);
  } else {
    job.run(0);
  }
  if (job.error) std::rethrow_exception(job.error);
}

float* scratch(Index count) {
  constexpr Index kAlignment = 64;
  thread_local std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
  thread_local Index size = 0;
  const Index wanted = (count * 4 + kAlignment - 1) / kAlignment * kAlignment;
#ifdef __SANITIZE_ADDRESS__
  size = 0;  // An exact fit lets the sanitizer see an overrun.
#endif
  if (wanted > size) {
    size = 0;
    memory.reset();
    memory.reset(std::aligned_alloc(kAlignment, wanted));
    if (!memory) throw std::bad_alloc();
    size = wanted;
  }
  return static_cast<float*>(memory.get());
}

}  // namespace mep
