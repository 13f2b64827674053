// Waiting without sleeping. Waking a core takes a tenth of a millisecond, and a gate's kernel would
// hold up the device for all of it.
#pragma once

#include <mutex>
#include <thread>

#include "traffic.h"

namespace mep::pager {

// A plain loop would slow the core's other hardware thread, which may be building the graph.
inline void relax(int times) {
  for (int i = 0; i < times; ++i) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
}

// False if it doesn't hold by the deadline.
template <class Condition>
bool spin_until(Time deadline, const Condition& holds) {
  while (!holds()) {
    if (Clock::now() >= deadline) return false;
    relax(64);
    std::this_thread::yield();
  }
  return true;
}

// For a lock that is held for microseconds, and that all the readers want at the same moment.
class BriefMutex {
 public:
  void lock() {
    for (int tries = 0; tries < 100; ++tries, relax(4)) {
      if (try_lock()) return;
    }
    mutex_.lock();
  }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace mep::pager
