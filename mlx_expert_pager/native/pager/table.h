// One pool's slots: what each holds, and the reads that fill them. `Table` in paging/slots/core.py
// says what each method does.
#pragma once

#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "queue.h"

namespace mep::pager {

using Numbers = std::vector<int>;  // Of slots, or keys: layer × experts + expert.
constexpr int kEmpty = -1;
constexpr double kWaitPenalty = 0.5;  // As in placement/slots.py.

struct Counters {
  std::atomic<std::int64_t> hits{0}, misses{0}, foreseen{0}, prefetched{0}, read_nanoseconds{0};
};

// The address of a pool's array, and the bytes that each slot has of it.
using Stack = std::pair<std::uintptr_t, Bytes>;

// Used by one thread at a time. Python may read the atomic members even while a gate runs.
class Table {
 public:
  // `score` is indexed by key, and ends with the score of an empty slot. A layer has `experts`.
  Table(ReadQueue& queue, Counters& counters, std::span<const double> score, int experts,
        Numbers members, std::vector<Stack> stacks, const Numbers& contents)
      : queue_(queue),
        counters_(counters),
        score_(score),
        experts_(experts),
        members_(std::move(members)),
        stacks_(std::move(stacks)),
        key_in_(contents.size(), kEmpty),
        contents_(contents.size(), kEmpty),
        pinned_(contents.size()),
        slot_of_(score.size()),
        unwritten_(slots()) {
    for (const auto& stack : stacks_) bytes_ += stack.second;
    for (auto& slot : slot_of_) slot = kEmpty;
    for (int slot = 0; slot < slots(); ++slot) assign(slot, contents[slot]);
  }

  [[nodiscard]] int slots() const { return static_cast<int>(key_in_.size()); }
  [[nodiscard]] int reading() const { return static_cast<int>(reads_.size()); }
  [[nodiscard]] int unwritten() const { return unwritten_; }
  [[nodiscard]] double mean_read_seconds() const { return mean_read_seconds_; }
  [[nodiscard]] const Numbers& members() const { return members_; }
  [[nodiscard]] const Numbers& key_in() const { return key_in_; }
  [[nodiscard]] bool holds(int key) const { return slot_of_.at(key) != kEmpty; }

  // As `key_in`, but safe while a gate runs.
  [[nodiscard]] Numbers snapshot() const {
    Numbers keys(key_in_.size(), kEmpty);
    for (const int key : members_) {
      if (const int slot = slot_of_[key]; slot != kEmpty) keys[slot] = key;
    }
    return keys;
  }

  [[nodiscard]] Numbers slots_of(Numbers keys) const {
    for (int& key : keys) key = slot_of_.at(key);
    return keys;
  }

  void unpin(const Numbers& slots) {
    for (const int slot : slots) pinned_.at(slot) = false;
  }

  Numbers find_misses(const Numbers& keys, int uses) {
    collect_reads();
    const std::set<int> wanted(keys.begin(), keys.end());
    int early = 0;
    for (const auto& [slot, read] : Reads(reads_)) {
      if (wanted.contains(key_in_[slot])) {
        early += foreseen_.contains(key_in_[slot]) ? 0 : 1;
        queue_.submit(read, kDemand);
      } else if (read->priority == kAhead) {
        call_off(slot);
      }
    }
    Numbers misses;
    for (const int key : keys) {
      if (holds(key)) {
        pinned_[slot_of_[key]] = true;
        early += foreseen_.contains(key) ? 1 : 0;
      } else {
        misses.push_back(key);
      }
    }
    foreseen_.clear();
    const int missed = early + static_cast<int>(misses.size());
    counters_.foreseen += early;
    counters_.misses += missed;
    counters_.hits += uses - missed;
    return misses;
  }

  int demand(const Numbers& keys, Priority priority) {
    const Numbers slots = start(keys, pinned_, priority);
    for (const int slot : slots) pinned_[slot] = true;
    return static_cast<int>(slots.size());
  }

  int prefetch(const Numbers& keys, Priority priority) {
    Numbers absent;
    std::vector<bool> keep = pinned_;
    for (const int key : keys) {
      if (holds(key)) {
        keep[slot_of_[key]] = true;
      } else if (!failed_.contains(key) && std::ssize(absent) < (slots() / 2) - reading() &&
                 queue_.is_local(key)) {
        absent.push_back(key);
      }
    }
    const auto count = std::ssize(start(absent, keep, priority));
    if (priority == kAhead) foreseen_.insert(absent.begin(), absent.begin() + count);
    return static_cast<int>(count);
  }

  double arrival(int key) {
    const auto found = reads_.find(slot_of_.at(key));
    if (found == reads_.end() || found->second->finished) return 0;
    const Time began = queue_.began(*found->second);
    return began == Time::max() ? std::numeric_limits<double>::infinity()
                                : std::chrono::duration<double>(began.time_since_epoch()).count();
  }

  // The first of these slots whose bytes are not there by the deadline, or kEmpty.
  int wait(const Numbers& slots, Time deadline) {
    for (const int slot : slots) {
      if (reads_.contains(slot)) queue_.submit(reads_[slot], kDemand);
    }
    for (const int slot : slots) {
      const auto found = reads_.find(slot);
      if (found == reads_.end()) continue;
      const Time began = Clock::now();
      const bool ended = queue_.wait(*found->second, deadline);
      counters_.read_nanoseconds += std::chrono::nanoseconds(Clock::now() - began).count();
      if (!ended || found->second->failed) return slot;
      settle(slot);
    }
    return kEmpty;
  }

  [[nodiscard]] bool has_failed(int slot) const {
    return reads_.at(slot)->finished && reads_.at(slot)->failed;
  }

  // The slot's read has succeeded, or someone else has filled it.
  void settle(int slot) {
    mean_read_seconds_ = ((15 * mean_read_seconds_) + reads_.at(slot)->seconds) / 16;
    reads_.erase(slot);
    failed_.erase(key_in_[slot]);
    written(slot, key_in_[slot]);
  }

  // False if a read was still running at the deadline.
  bool make_room(Time deadline) {
    for (const auto& [slot, read] : Reads(reads_)) {
      if (!pinned_[slot]) call_off(slot);
    }
    for (const auto& [slot, read] : reads_) {
      if (!pinned_[slot] && !queue_.wait(*read, deadline)) return false;
    }
    collect_reads();
    return true;
  }

  void collect_reads() {
    for (const auto& [slot, read] : Reads(reads_)) {
      if (!read->finished) continue;
      if (!read->failed) {
        settle(slot);
      } else if (!pinned_[slot]) {
        reads_.erase(slot);
        failed_.insert(key_in_[slot]);
        assign(slot, kEmpty);
      }
    }
  }

  // Unpins every slot, and leaves no read running, unless it is false.
  bool rebuild(Time deadline) {
    pinned_.assign(pinned_.size(), false);
    return make_room(deadline);
  }

  [[nodiscard]] bool consistent() const {
    const auto held = std::count_if(members_.begin(), members_.end(), [&](int key) {
      return holds(key) && key_in_[slot_of_[key]] == key;
    });
    for (int slot = 0; slot < slots(); ++slot) {
      if (reads_.contains(slot) ? key_in_[slot] == kEmpty : key_in_[slot] != contents_[slot]) {
        return false;
      }
    }
    return held + std::count(key_in_.begin(), key_in_.end(), kEmpty) == slots() &&
           held == std::count_if(slot_of_.begin(), slot_of_.end(), [](int s) { return s >= 0; });
  }

 private:
  using Reads = std::map<int, std::shared_ptr<Read>>;

  void map(int slot, int key) {
    if (key_in_[slot] != kEmpty) slot_of_[key_in_[slot]] = kEmpty;
    key_in_[slot] = key;
    if (key != kEmpty) slot_of_.at(key) = slot;
  }

  void written(int slot, int key) {
    unwritten_ += (key == kEmpty ? 1 : 0) - (contents_[slot] == kEmpty ? 1 : 0);
    contents_[slot] = key;
  }

  void assign(int slot, int key) {
    map(slot, key);
    written(slot, key);
  }

  [[nodiscard]] Numbers victims(const Numbers& keys, const std::vector<bool>& keep,
                                bool idle) const {
    Numbers found;
    if (keys.empty()) return found;
    if (key_in_.size() == members_.size()) {
      // With a slot for everyone, each has its own.
      for (const int key : keys) {
        const auto place = std::lower_bound(members_.begin(), members_.end(), key);
        found.push_back(static_cast<int>(place - members_.begin()));
      }
      return found;
    }
    const int layers = static_cast<int>(score_.size() - 1) / experts_;
    const int next = (keys.front() / experts_) + 1;
    const double penalty = idle ? 0 : kWaitPenalty / layers;
    std::vector<std::pair<double, int>> costs;
    costs.reserve(key_in_.size());
    for (int slot = 0; slot < slots(); ++slot) {
      const int key = key_in_[slot];
      if (!keep[slot] && !reads_.contains(slot)) {
        const int wait = ((key / experts_) - next + layers) % layers;
        costs.emplace_back(key == kEmpty ? score_.back() : score_[key] - (penalty * wait), slot);
      }
    }
    const auto end = costs.begin() + std::min(std::ssize(keys), std::ssize(costs));
    std::partial_sort(costs.begin(), end, costs.end());
    for (auto cost = costs.begin(); cost != end; ++cost) found.push_back(cost->second);
    return found;
  }

  Numbers start(const Numbers& keys, const std::vector<bool>& keep, Priority priority) {
    Numbers slots = victims(keys, keep, priority == kBackground);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      auto read = std::make_shared<Read>();
      read->blob = keys[i];
      for (const auto& [address, size] : stacks_) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): Python gives addresses as numbers.
        read->views.emplace_back(reinterpret_cast<std::uint8_t*>(address) + (slots[i] * size),
                                 size);
      }
      read->parts = queue_.parts(bytes_, slots.size(), priority);
      map(slots[i], keys[i]);
      queue_.submit(reads_[slots[i]] = read, priority);
    }
    if (priority != kDemand) counters_.prefetched += std::ssize(slots);
    return slots;
  }

  void call_off(int slot) {
    Read& read = *reads_.at(slot);
    if (!queue_.cancel(read)) return;
    if (read.priority != kDemand) --counters_.prefetched;
    reads_.erase(slot);
    map(slot, kEmpty);
    // Nothing was written, so the expert that made way has its slot back, unless it found another.
    const int intact = contents_[slot];
    assign(slot, intact == kEmpty || holds(intact) ? kEmpty : intact);
  }

  ReadQueue& queue_;
  Counters& counters_;
  std::span<const double> score_;
  int experts_;
  Numbers members_;
  std::vector<Stack> stacks_;
  Bytes bytes_ = 0;
  Numbers key_in_;    // The expert that has each slot, into which it may still be loading.
  Numbers contents_;  // The expert whose bytes were last known to be in each slot.
  std::vector<bool> pinned_;
  std::vector<std::atomic<int>> slot_of_;
  std::atomic<int> unwritten_;
  Reads reads_;  // By slot, until they are settled.
  std::set<int> foreseen_, failed_;
  std::atomic<double> mean_read_seconds_{0};
};

}  // namespace mep::pager
