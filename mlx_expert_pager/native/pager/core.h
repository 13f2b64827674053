// The pager's core: its pools' tables, the reads into them, and what a gate does with both.
#pragma once

#include <cstring>
#include <utility>

#include "scores.h"
#include "table.h"

namespace mep::pager {

// Why a gate gave up.
enum class Failure : std::uint8_t { kNone, kSlow, kUnreadable };

// Experts that a benchmark names in place of a gate's guess, which is still computed and paid for.
using Named = std::optional<std::vector<std::uint32_t>>;

using Report = std::pair<Failure, std::vector<Numbers>>;

// Owns the files, the queue and the tables. Gates run one after another on MLX's thread, and Python
// changes nothing from the first gate of a pass until the last has run.
class Core {
 public:
  using Ids = std::span<const std::uint32_t>;
  using Output = std::span<std::uint32_t>;

  // Metal ends a command buffer that has waited five seconds.
  static constexpr double kPatience = 1.8;

  Core(bool bypass_cache, int readers, Scores scores)
      : files(bypass_cache),
        queue(files, readers),
        scores_(scores),
        experts_(static_cast<int>(scores.experts)),
        table_of_(scores.score.size() - 1) {}

  Files files;
  ReadQueue queue;
  Counters counters;

  // It takes the place of any earlier table of these members, in which no read may be running.
  std::shared_ptr<Table> add_table(Numbers members, std::vector<Stack> stacks,
                                   const Numbers& contents) {
    auto table = std::make_shared<Table>(queue, counters, scores_.score, experts_,
                                         std::move(members), std::move(stacks), contents);
    for (const int key : table->members()) table_of_.at(key) = table;
    return table;
  }

  // Gates that were made before the last `finish` do nothing, should they ever run.
  [[nodiscard]] int epoch() const { return epoch_; }

  // Why a gate has given up, if one has, and the keys that each gate was asked for since the last
  // call. That spares Python a copy from the device. It never waits for a gate that is running.
  Report collect() {
    const std::scoped_lock lock(asked_mutex_);
    return {failure_, std::exchange(asked_, {})};
  }

  // The same, once the last gate's experts have been computed. The tables are then Python's.
  Report finish() {
    const std::scoped_lock lock(mutex_);
    unpin();
    ++epoch_;
    Report report = collect();
    failure_ = Failure::kNone;
    return report;
  }

  // Gives each of a layer's experts a slot, and waits for their bytes. They are all in one table,
  // which has room for them. `guess` has the next layer's likely experts, likeliest first.
  // Whatever goes wrong, `slots` gets valid numbers, so that the graph can run to its end.
  void gate(int epoch, int layer, const ScoreUpdate& update, Ids ids, Ids guess, Output slots) {
    std::fill(slots.begin(), slots.end(), 0);
    guarded(epoch, [&](Time deadline) {
      unpin();  // The layer before has been computed, since this gate depends on it.
      const Numbers keys = keys_of(layer, ids);
      if (keys.size() != ids.size()) return Failure::kUnreadable;
      note(keys);
      scores_.apply(update, layer, keys);
      if (!acquire(keys, deadline)) return Failure::kSlow;
      read_ahead(distinct(keys_of(layer + 1, guess)));
      const Numbers found = pinned_table_->slots_of(keys);
      std::copy(found.begin(), found.end(), slots.begin());
      return wait(pinned_, deadline);
    });
  }

  // The same for rows of an embedding: each of `out` gets the rows `ids` of one of `blobs`.
  void rows(int epoch, const Numbers& blobs, Ids ids, const Views& out) {
    for (const auto& view : out) std::fill(view.begin(), view.end(), 0);
    guarded(epoch, [&](Time deadline) {
      std::vector<std::pair<std::shared_ptr<Read>, std::uint8_t*>> reads;
      for (std::size_t i = 0; i < blobs.size() * ids.size(); ++i) {
        const std::size_t tensor = i / ids.size(), row = i % ids.size();
        const std::size_t size = out[tensor].size() / ids.size();
        auto read = std::make_shared<Read>();
        read->blob = blobs[tensor];
        read->start = ids[row] * size;
        read->buffer.resize(size);
        read->views = {read->buffer};
        queue.submit(read, kDemand);
        reads.emplace_back(read, &out[tensor][row * size]);
      }
      for (const auto& [read, target] : reads) {
        if (!queue.wait(*read, deadline)) return Failure::kSlow;
        if (read->failed) return Failure::kUnreadable;
        std::memcpy(target, read->buffer.data(), read->buffer.size());
      }
      return Failure::kNone;
    });
  }

 private:
  static constexpr int kMaxAhead = 32;  // As in paging/pager.py.

  // After one failure the pass is lost, and its other gates wait for nothing.
  template <class Work>
  void guarded(int epoch, const Work& work) {
    const std::scoped_lock lock(mutex_);
    if (epoch != epoch_ || failure_ != Failure::kNone) return;
    try {
      failure_ = work(after(Clock::now(), kPatience));
    } catch (...) {
      failure_ = Failure::kUnreadable;
      throw;
    }
  }

  void note(const Numbers& keys) {
    const std::scoped_lock lock(asked_mutex_);
    asked_.push_back(keys);
  }

  bool acquire(const Numbers& keys, Time deadline) {
    const Numbers wanted = distinct(keys);
    Table& table = *(pinned_table_ = table_of_[keys.front()]);
    const Numbers misses = table.find_misses(wanted, static_cast<int>(keys.size()));
    const bool crowded = std::ssize(wanted) + table.reading() > table.slots();
    const bool room = misses.empty() || !crowded || table.make_room(deadline);
    const bool placed = room && table.demand(misses, kDemand) == std::ssize(misses);
    pinned_ = table.slots_of(wanted);
    std::erase(pinned_, kEmpty);
    return placed;
  }

  Failure wait(const Numbers& slots, Time deadline) {
    const int slot = pinned_table_->wait(slots, deadline);
    if (slot == kEmpty) return Failure::kNone;
    return pinned_table_->has_failed(slot) ? Failure::kUnreadable : Failure::kSlow;
  }

  void unpin() {
    if (pinned_table_) pinned_table_->unpin(pinned_);
    pinned_table_.reset();
    pinned_.clear();
  }

  // Without the experts that the model doesn't have.
  [[nodiscard]] Numbers keys_of(int layer, Ids ids) const {
    Numbers keys;
    for (const std::int64_t id : ids) {
      const std::int64_t key = (static_cast<std::int64_t>(layer) * experts_) + id;
      if (id < experts_ && key < std::ssize(table_of_) && table_of_[key]) {
        keys.push_back(static_cast<int>(key));
      }
    }
    return keys;
  }

  static Numbers distinct(const Numbers& keys) {
    Numbers firsts;
    for (const int key : keys) {
      if (std::find(firsts.begin(), firsts.end(), key) == firsts.end()) firsts.push_back(key);
    }
    return firsts;
  }

  void read_ahead(const Numbers& keys) {
    std::map<Table*, Numbers> by_table;
    int absent = 0;
    for (const int key : keys) {
      Table* table = table_of_[key].get();
      if (table->holds(key) || ++absent <= kMaxAhead) by_table[table].push_back(key);
    }
    for (const auto& [table, its] : by_table) table->prefetch(its, kAhead);
  }

  Scores scores_;
  int experts_;
  std::vector<std::shared_ptr<Table>> table_of_;  // By key.
  std::mutex mutex_;                              // Held while a gate runs.
  std::atomic<int> epoch_{0};
  std::atomic<Failure> failure_{Failure::kNone};
  std::shared_ptr<Table> pinned_table_;
  Numbers pinned_;
  BriefMutex asked_mutex_;
  std::vector<Numbers> asked_;
};

}  // namespace mep::pager
