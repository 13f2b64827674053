// The host's half of CUDA's gate: a thread that hears each kernel, and answers for the core.
#pragma once

#include <stdexcept>

#include "../pager/core.h"
#include "staging.h"

namespace mep::cuda {

// Owns the thread, and the gates that have been built but not answered. One thread at a time may
// call it.
class Relay {
 public:
  // Each answer comes `latency` seconds late, for a forecast of a slower round trip.
  Relay(pager::Core& core, Staging& staging, Channel& channel, double latency)
      : core_(core), staging_(staging), channel_(channel), latency_(latency) {
    thread_ = std::thread([this] { serve(); });
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

  ~Relay() {
    finish();
    std::unique_lock lock(mutex_);
    closed_ = true;
    lock.unlock();
    changed_.notify_all();
    thread_.join();
  }

  // The turn of the kernel that is about to be built. Kernels must run in the order of their turns,
  // and slots are filled only by them until `finish`.
  Word expect(int layer, pager::ScoreUpdate update, std::size_t uses, std::size_t guesses,
              pager::Named named) {
    if (uses + guesses > kMaxIds) throw std::length_error("Too many experts for one gate.");
    if (turn_ == 0) {
      staging_.hold();
      for (Word* count : {&channel_.asked, &channel_.answered, &channel_.gave_up}) store(*count, 0);
    }
    const std::scoped_lock lock(mutex_);
    gates_.push_back({turn_ = (turn_ % kTurns) + 1, core_.epoch(), layer, std::move(update), uses,
                      guesses, std::move(named)});
    ++news_;
    changed_.notify_all();
    return turn_;
  }

  // Call it once no kernel is running. True if one gave up.
  bool finish() {
    staging_.release();
    std::unique_lock lock(mutex_);
    gates_.clear();
    finishing_ = true;
    changed_.wait(lock, [&] { return !serving_; });
    finishing_ = false;
    const bool failed = gave_up();
    turn_ = 0;
    return failed;
  }

  // Whether a kernel has, since the last `finish`.
  [[nodiscard]] bool gave_up() const { return turn_ != 0 && load(channel_.gave_up) != 0; }

 private:
  // Turns go round, since Python keeps an array on the device for each.
  static constexpr Word kTurns = 64;

  struct Gate {
    Word turn;
    int epoch, layer;
    pager::ScoreUpdate update;
    std::size_t uses, guesses;
    pager::Named named;
  };

  void serve() {
    for (std::unique_lock lock(mutex_);;) {
      if (gates_.empty()) await_news(lock);
      changed_.wait(lock, [&] { return closed_ || !gates_.empty(); });
      if (closed_) return;
      const Gate gate = std::move(gates_.front());
      gates_.pop_front();
      serving_ = true;
      lock.unlock();
      poll([&] { return load(channel_.asked) == gate.turn || finishing_; });
      if (!finishing_) answer(gate);
      lock.lock();
      serving_ = false;
      changed_.notify_all();
    }
  }

  // Or Python would have to wake this thread for each gate that it builds.
  void await_news(std::unique_lock<pager::BriefMutex>& lock) {
    const unsigned seen = news_;
    lock.unlock();
    pager::spin_until(pager::after(pager::Clock::now(), kSpinSeconds),
                      [&] { return news_ != seen; });
    lock.lock();
  }

  void answer(const Gate& gate) {
    const pager::Time due = pager::after(pager::Clock::now(), latency_);
    poll([&] { return pager::Clock::now() >= due; });
    // The core has noted a failure before it throws, and the kernel must be let go.
    pager::attempt([&] {
      const std::vector<std::uint32_t> ids(channel_.ids, channel_.ids + gate.uses + gate.guesses);
      const pager::Core::Ids given(ids);
      core_.gate(gate.epoch, gate.layer, gate.update, given.first(gate.uses),
                 gate.named ? *gate.named : given.subspan(gate.uses), {channel_.slots, gate.uses});
      return true;
    });
    store(channel_.answered, gate.turn);
  }

  pager::Core& core_;
  Staging& staging_;
  Channel& channel_;
  double latency_;
  Word turn_ = 0;  // The last that was given out, or zero after `finish`.
  pager::BriefMutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Gate> gates_;
  bool serving_ = false, closed_ = false;
  std::atomic<bool> finishing_{false};
  std::atomic<unsigned> news_{0};
  std::thread thread_;
};

}  // namespace mep::cuda
