// Getting an expert into a slot that the host can't write: it is read into a pinned buffer, and
// copied from there.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <thread>

#include "../pager/queue.h"
#include "channel.h"

namespace mep::cuda {

inline Word load(const Word& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
inline void store(Word& word, Word value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

constexpr double kSpinSeconds = 0.005;

// A kernel can't wake a thread. Sleeping is too slow for a gate, and spinning for a long pause.
template <class Condition>
void poll(const Condition& holds) {
  if (pager::spin_until(pager::after(pager::Clock::now(), kSpinSeconds), holds)) return;
  while (!holds()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// Python finds these in libcuda, so that the module needs no CUDA to build or to load.
struct Driver {
  void* context;
  int (*set_context)(void* context);
  int (*copy)(Word target, const void* source, std::size_t size, void* stream);
  int (*synchronize)(void* stream);
};

using Buffers = std::map<std::uint8_t*, void*>;  // Each pinned buffer, and its stream.

// Owns the buffers, one for each reader, and the channel's copies. Any thread may call it.
//
// While a kernel spins, a call of the driver may not return until the kernel has. So from `hold`
// until `release` the gates' kernels do the copying, and otherwise the driver does.
class Staging : public pager::Staging {
 public:
  using Buffer = std::uint8_t*;

  Staging(Driver driver, Buffers buffers, Channel& channel)
      : driver_(driver), streams_(std::move(buffers)), channel_(channel) {
    for (const auto& [buffer, stream] : streams_) free_.push_back(buffer);
  }

  Buffer take() override {
    const std::scoped_lock lock(mutex_);
    Buffer buffer = free_.back();
    free_.pop_back();
    return buffer;
  }

  void give_back(Buffer buffer) override {
    const std::scoped_lock lock(mutex_);
    free_.push_back(buffer);
  }

  bool upload(Buffer buffer, const pager::Views& targets) override {
    if (targets.size() > kMaxTensors) return false;
    std::unique_lock lock(mutex_);
    ++uploading_;
    const Word number = held_ ? post(buffer, targets) : 0;
    lock.unlock();
    if (number != 0) poll([&] { return copied(number) || !held_; });
    const bool done = (number != 0 && copied(number)) || by_driver(buffer, targets);
    lock.lock();
    --uploading_;
    idle_.notify_all();
    return done;
  }

  // Call both while no gate's kernel is running.
  void hold() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return uploading_ == 0; });
    store(channel_.posted, 0);
    for (Word& count : channel_.copied) store(count, 0);
    held_ = true;
  }

  void release() { held_ = false; }

 private:
  // How many copies there are with this one.
  Word post(Buffer buffer, const pager::Views& targets) {
    const Word earlier = load(channel_.posted);
    Copy& copy = channel_.copies[earlier % kMaxCopies];
    copy.source = reinterpret_cast<Word>(buffer);
    copy.tensors = targets.size();
    for (std::size_t i = 0; i < targets.size(); ++i) {
      copy.targets[i] = reinterpret_cast<Word>(targets[i].data());
      copy.sizes[i] = targets[i].size();
    }
    store(channel_.posted, earlier + 1);
    return earlier + 1;
  }

  [[nodiscard]] bool copied(Word number) const {
    return std::all_of(std::begin(channel_.copied), std::end(channel_.copied),
                       [&](const Word& count) { return load(count) >= number; });
  }

  [[nodiscard]] bool by_driver(Buffer buffer, const pager::Views& targets) const {
    void* stream = streams_.at(buffer);
    bool sound = driver_.set_context(driver_.context) == 0;
    const std::uint8_t* source = buffer;
    for (const auto& target : targets) {
      const auto address = reinterpret_cast<Word>(target.data());
      sound = sound && driver_.copy(address, source, target.size(), stream) == 0;
      source += target.size();
    }
    return driver_.synchronize(stream) == 0 && sound;
  }

  Driver driver_;
  Buffers streams_;
  std::vector<Buffer> free_;
  Channel& channel_;
  pager::BriefMutex mutex_;
  std::condition_variable_any idle_;
  int uploading_ = 0;
  std::atomic<bool> held_{false};
};

}  // namespace mep::cuda
