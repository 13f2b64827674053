// Threads that read, demand first. Nobody else reads, so a stalled disk never stalls a gate.
#pragma once

#include <atomic>
#include <condition_variable>
#include <stdexcept>
#include <thread>
#include <utility>

#include "files.h"
#include "spin.h"
#include "traffic.h"

namespace mep::pager {

enum Priority : std::uint8_t { kDemand, kAhead, kBackground };

struct Read {
  int blob = 0;
  Views views;
  Priority priority = kDemand;
  int parts = 1;  // Each may go to another thread.
  // Set for a piece of a blob, which has no checksum and isn't counted as an expert's bytes.
  std::optional<Bytes> start;
  std::vector<std::uint8_t> buffer;  // For `views`, where whoever asked may not wait for the end.

  // The queue writes the rest. Once it has finished, nothing changes.
  std::atomic<bool> finished{false};
  bool queued = false, guessed = false, failed = false;
  Time began = Time::max(), due;
  double seconds = 0;
  int taken = 0, done = 0, changes = 0;
  // Where slots are device memory: the slot, while `views` is the staging buffer.
  Views targets;
  std::uint8_t* staged = nullptr;
  bool fetching = false;
};

// For slots that the host can't write: a buffer for each reader, and the copy from there.
class Staging {
 public:
  virtual ~Staging() = default;
  virtual std::uint8_t* take() = 0;
  virtual void give_back(std::uint8_t* buffer) = 0;
  // It returns when the bytes are in `targets`, or false.
  virtual bool upload(std::uint8_t* buffer, const Views& targets) = 0;
};

// Running out of memory fails the work, and not the process.
template <class Work>
bool attempt(const Work& work) {
  try {
    return work();
  } catch (const std::exception&) {
    return false;
  }
}

// Owns the reader threads. A demand starts at once. A guess, which may yet be called off, waits for
// room on the disk. Any thread may call it.
class ReadQueue {
 public:
  ReadQueue(Files& files, int readers) : files_(files), readers_(readers) {}
  ReadQueue(const ReadQueue&) = delete;
  ReadQueue& operator=(const ReadQueue&) = delete;
  ~ReadQueue() { close(); }

  // For each of `count` reads that are submitted together. One read leaves a disk's queue, and the
  // other cores, mostly idle. A guess stays whole unless that is known to help.
  int parts(Bytes size, std::size_t count, Priority priority) {
    if (priority == kBackground || (priority == kAhead && !parallel())) return 1;
    const auto most = static_cast<Bytes>(readers_ / count);
    return static_cast<int>(std::max<Bytes>(1, std::min(most, size / kPartBytes)));
  }

  // Submitting a queued read again, with a higher priority, promotes it.
  void submit(const std::shared_ptr<Read>& read, Priority priority) {
    const std::scoped_lock lock(mutex_);
    if (priority == kDemand && read->guessed) confirm(*read);
    if (read->taken > 0 || (read->queued && read->priority <= priority)) return;
    read->queued = true;
    read->priority = priority;
    queues_[priority].push_back(read);
    ++news_;
    while (!closed_ && threads_.size() < readers_) threads_.emplace_back([this] { serve(); });
    if (has_room(priority)) wanted_.notify_one();
  }

  // True if it never wrote anything, and never will.
  bool cancel(Read& read) {
    const std::scoped_lock lock(mutex_);
    if (read.taken > 0) return false;
    read.taken = read.parts;
    return true;
  }

  Time began(const Read& read) {
    const std::scoped_lock lock(mutex_);
    return read.began;
  }

  // False if it has not finished by then.
  bool wait(const Read& read, Time deadline) {
    stay_awake(Clock::now(), [&] { return read.finished.load(); });
    std::unique_lock lock(mutex_);
    return ended_.wait_until(lock, deadline, [&] { return read.finished.load(); });
  }

  // Makes reads take as long as they would on a slower disk, which serves one at a time.
  void throttle(double rate, double latency) {
    const std::scoped_lock lock(mutex_);
    rate_ = rate;
    latency_ = latency;
  }

  // For slots that are device memory. Call it before the first read.
  void stage(std::shared_ptr<Staging> staging) { staging_ = std::move(staging); }

  // For a model on the hub: from now on, a demand that fails goes to `next_fetch`.
  void expect_fetchers() {
    const std::scoped_lock lock(mutex_);
    has_fetchers_ = true;
  }

  // Waits for such a demand. The caller fills its `views` and calls `fetched`. Null once closed.
  Read* next_fetch() {
    std::unique_lock lock(mutex_);
    fetches_changed_.wait(lock, [&] { return closed_ || !to_fetch_.empty(); });
    if (to_fetch_.empty()) return nullptr;
    Read* read = to_fetch_.front();
    to_fetch_.pop_front();
    return read;
  }

  void fetched(Read& read, bool sound) {
    const std::scoped_lock lock(mutex_);
    read.fetching = false;
    read.failed = !sound;
    fetches_changed_.notify_all();
  }

  [[nodiscard]] bool is_local(int blob) const { return files_.is_local(blob); }
  [[nodiscard]] std::size_t readers() const { return readers_; }

  bool parallel() {
    const std::scoped_lock lock(mutex_);
    return traffic_.parallel();
  }

  // How long the oldest read that is running has been at the disk.
  double longest_read_seconds() {
    const std::scoped_lock lock(mutex_);
    return running_since_.empty() ? 0 : seconds_since(*running_since_.begin());
  }

  [[nodiscard]] Bytes bytes_read() const { return bytes_read_; }

  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    auto threads = std::move(threads_);
    lock.unlock();
    wanted_.notify_all();
    fetches_changed_.notify_all();
    for (auto& thread : threads) thread.join();
  }

 private:
  static constexpr int kBackgroundReaders = 2;
  static constexpr Bytes kPartBytes = 384L * 1024;
  static constexpr double kAwakeSeconds = 0.002;

  // A host with a GPU of its own has cores to spare, so there threads spin before they sleep.
  template <class Condition>
  bool stay_awake(Time since, const Condition& until) const {
    const Time deadline = after(since, kAwakeSeconds);
    return staging_ && Clock::now() < deadline && spin_until(deadline, until);
  }

  [[nodiscard]] bool has_room(Priority priority) const {
    if (priority == kDemand || traffic_.running() == 0) return true;
    if (traffic_.parallel()) return priority == kAhead || traffic_.running() < kBackgroundReaders;
    // One guess follows the last demand without a gap, or the disk would idle for a read's latency.
    return priority == kAhead && traffic_.running() == 1 && guesses_ == 0;
  }

  // A running guess that has proved right is a demand, which the next guess may follow.
  void confirm(Read& read) {
    read.guessed = false;
    --guesses_;
    ++news_;
    if (next()) wanted_.notify_one();
  }

  std::shared_ptr<Read> next() {
    for (const Priority priority : {kDemand, kAhead, kBackground}) {
      auto& queue = queues_[priority];
      while (!queue.empty() && queue.front()->taken == queue.front()->parts) queue.pop_front();
      if (!queue.empty() && (queue.front()->taken > 0 || has_room(priority))) return queue.front();
    }
    return nullptr;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (std::shared_ptr<Read> read;; read.reset()) {
      if (staging_) await_work(lock);
      wanted_.wait(lock, [&] { return (read = next()) || closed_; });
      if (!read) return;
      const int part = read->taken++;
      if (part == 0) begin(*read);
      if (next()) wanted_.notify_one();
      lock.unlock();
      const bool sound = attempt([&] { return read_part(*read, part); });
      lock.lock();
      read->failed = read->failed || !sound;
      if (++read->done == read->parts) finish(*read, lock);
    }
  }

  void await_work(std::unique_lock<BriefMutex>& lock) {
    bool awake = true;
    for (const Time since = Clock::now(); awake && !next();) {
      const unsigned seen = news_;
      lock.unlock();
      awake = stay_awake(since, [&] { return news_ != seen; });
      lock.lock();
    }
  }

  void begin(Read& read) {
    const Bytes size = size_of(read.views);
    read.began = Clock::now();
    running_since_.insert(read.began);
    read.changes = files_.changes();
    read.guessed = read.priority != kDemand;
    guesses_ += read.guessed ? 1 : 0;
    if (staging_ && !read.start) {
      read.staged = staging_->take();
      read.targets = std::exchange(read.views, {std::span(read.staged, size)});
    }
    traffic_.enter(read.start ? 0 : size, read.parts, read.began);
    if (rate_ > 0 && !read.start) {
      const Time from = std::max(free_, after(read.began, latency_));
      read.due = free_ = after(from, static_cast<double>(size) / rate_);
    }
  }

  bool read_part(const Read& read, int part) {
    const Bytes each = (size_of(read.views) + read.parts - 1) / read.parts, from = part * each;
    return files_.read(read.blob, read.start.value_or(0) + from, cut(read.views, from, each));
  }

  void finish(Read& read, std::unique_lock<BriefMutex>& lock) {
    if (!read.failed && !read.start) {
      lock.unlock();
      const bool sound = attempt([&] { return files_.check(read.blob, read.views, read.changes); });
      std::this_thread::sleep_until(read.due);
      lock.lock();
      read.failed = !sound;
      if (sound) bytes_read_ += size_of(read.views);
    }
    running_since_.erase(running_since_.find(read.began));
    traffic_.leave(read.failed, Clock::now());
    guesses_ -= std::exchange(read.guessed, false) ? 1 : 0;
    const bool fetches =
        read.failed && has_fetchers_ && !closed_ && !read.start && read.priority == kDemand;
    if (fetches || read.staged != nullptr) {
      ++news_;
      wanted_.notify_one();  // The disk is free for another.
    }
    if (fetches) {
      read.fetching = true;
      to_fetch_.push_back(&read);
      fetches_changed_.notify_all();
      fetches_changed_.wait(lock, [&] { return !read.fetching; });
    }
    if (read.staged != nullptr) {
      lock.unlock();
      const bool sound = !read.failed && staging_->upload(read.staged, read.targets);
      staging_->give_back(read.staged);
      lock.lock();
      read.failed = !sound;
    }
    read.seconds = seconds_since(read.began);
    read.finished = true;
    ended_.notify_all();
  }

  Files& files_;
  std::size_t readers_;
  BriefMutex mutex_;
  std::condition_variable_any wanted_, ended_, fetches_changed_;
  std::array<std::deque<std::shared_ptr<Read>>, 3> queues_;
  std::deque<Read*> to_fetch_;  // The reader of each waits until it has been fetched.
  std::vector<std::thread> threads_;
  Traffic traffic_;
  std::multiset<Time> running_since_;
  int guesses_ = 0;  // Of the reads that are running.
  std::shared_ptr<Staging> staging_;
  double rate_ = 0, latency_ = 0;
  Time free_;
  std::atomic<Bytes> bytes_read_{0};
  std::atomic<unsigned> news_{0};  // It changes when a read may have become ready to start.
  bool has_fetchers_ = false, closed_ = false;
};

}  // namespace mep::pager
