// Reading blobs from local files. It says only whether a read succeeded: Python repeats one that
// did not, and finds the cause.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "checksum.h"
#include "spin.h"

namespace mep::pager {

using Stamp = std::array<std::int64_t, 3>;     // The size, and when the data and the inode changed.
using Extent = std::tuple<int, Bytes, Bytes>;  // A file's number, an offset and a length.

// These two keep a read out of the page cache, as their namesakes in shard_tools do.
inline void no_cache(int fd) {
#ifdef __APPLE__
  fcntl(fd, F_NOCACHE, 1);
  fcntl(fd, F_RDAHEAD, 0);
#else
  posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
#endif
}

inline void drop_from_cache([[maybe_unused]] int fd, [[maybe_unused]] Bytes offset,
                            [[maybe_unused]] Bytes length) {
#ifndef __APPLE__
  const Bytes page = getpagesize(), start = offset / page * page;
  posix_fadvise(fd, start, ((offset + length + page - 1) / page * page) - start,
                POSIX_FADV_DONTNEED);
#endif
}

// Owns the open files, and what has been checked of them. Any thread may read, once every file and
// blob has been added.
class Files {
 public:
  explicit Files(bool bypass_cache) : bypass_(bypass_cache) {}

  // With a stamp and a checksum of its samples, a file may not change. Without, its blobs are
  // checked again when it does.
  int add_file(std::string path, std::optional<Stamp> stamp, std::string samples) {
    files_.push_back({std::move(path), stamp, std::move(samples), nullptr});
    return static_cast<int>(files_.size()) - 1;
  }

  // A `fetched` blob has a file to itself, which may not have arrived yet and ends with the
  // checksum.
  void add_blob(int number, std::vector<Extent> extents, std::string checksum, bool fetched) {
    blobs_[number] = {std::move(extents), std::move(checksum), fetched};
  }

  // Whether it is on this machine. It asks the file system only about one that it has not read.
  bool is_local(int number) {
    const Blob& blob = blobs_.at(number);
    if (!blob.fetched) return true;
    const File& file = files_.at(std::get<0>(blob.extents.front()));
    if (const std::scoped_lock lock(mutex_); file.readable) return true;
    return access(file.path.c_str(), F_OK) == 0;
  }

  // The fetched blobs that were read since the last call. A disk budget evicts those last.
  std::set<int> take_used() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(used_, {});
  }

  // Counts the times that a file was seen rewritten, after which earlier checks say nothing.
  int changes() {
    const std::scoped_lock lock(mutex_);
    return changes_;
  }

  bool read(int number, Bytes start, const Views& views) {
    const Bytes end = start + size_of(views);
    Bytes position = 0;
    for (const auto& [file, offset, length] : blobs_.at(number).extents) {
      const Bytes low = std::max(start, position), high = std::min(end, position + length);
      if (low < high &&
          !read_file(file, offset + low - position, cut(views, low - start, high - low))) {
        return false;
      }
      position += length;
    }
    return end <= position;
  }

  // Of a whole blob, on its first use. `before` is what `changes` gave before it was read.
  bool check(int number, const Views& views, int before) {
    Blob& blob = blobs_.at(number);
    std::unique_lock lock(mutex_);
    if (blob.fetched) used_.insert(number);
    if (blob.checked == changes_) return true;
    lock.unlock();
    std::string wanted = blob.checksum;
    if (blob.fetched) {
      const auto& [file, offset, length] = blob.extents.back();
      wanted.resize(kChecksumDigits);
      auto* digits = reinterpret_cast<std::uint8_t*>(wanted.data());
      if (!read_file(file, offset + length, {{digits, wanted.size()}})) return false;
    }
    if (!wanted.empty() && checksum(views) != wanted) return false;
    lock.lock();
    blob.checked = before;
    return true;
  }

  // Call it once no read is running.
  void close() {
    const std::scoped_lock lock(mutex_);
    for (File& file : files_) file.kept.reset();
  }

 private:
  static constexpr std::size_t kMaxOpen = 32;  // Of macOS's 256. With more, none stays open.
  static constexpr Bytes kSamples = 32, kSampleBytes = 4096;  // As `sample` in shard_tools.

  struct Descriptor {
    explicit Descriptor(const std::string& path) : fd(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() {
      if (fd >= 0) ::close(fd);
    }
    const int fd;
  };
  struct File {
    std::string path;
    std::optional<Stamp> stamp;
    std::string samples;
    std::shared_ptr<Descriptor> kept;
    bool readable = false;  // At the last try.
  };
  struct Blob {
    std::vector<Extent> extents;
    std::string checksum;
    bool fetched = false;
    int checked = -1;
  };

  bool read_file(int number, Bytes offset, const Views& views) {
    File& file = files_.at(number);
    std::unique_lock lock(mutex_);
    auto opened = file.kept;
    lock.unlock();
    if (!opened) opened = std::make_shared<Descriptor>(file.path);
    // The stamp comes second, so that bytes of a file that was rewritten meanwhile are never used.
    const bool sound = read_fully(opened->fd, offset, views) && watch(file, opened->fd);
    lock.lock();
    // A drive that comes back needs new descriptors.
    file.kept = sound && files_.size() <= kMaxOpen ? opened : nullptr;
    file.readable = sound;
    return sound;
  }

  // Network file systems may return less than was asked.
  [[nodiscard]] bool read_fully(int fd, Bytes offset, const Views& views) const {
    const Bytes length = size_of(views);
    if (bypass_) no_cache(fd);
    for (Bytes done = 0; done < length;) {
      std::vector<iovec> rest;
      for (const auto& view : cut(views, done, length - done)) {
        rest.push_back({view.data(), view.size()});
      }
      const auto count = preadv(fd, rest.data(), static_cast<int>(rest.size()), offset + done);
      if (count == 0 || (count < 0 && errno != EINTR)) return false;
      done += std::max<Bytes>(count, 0);
    }
    if (bypass_) drop_from_cache(fd, offset, length);
    return true;
  }

  bool watch(File& file, int fd) {
    struct stat status{};
    if (fstat(fd, &status) != 0) return false;
    const auto ns = [](timespec time) { return (time.tv_sec * 1'000'000'000LL) + time.tv_nsec; };
#ifdef __APPLE__
    const Stamp now{status.st_size, ns(status.st_mtimespec), ns(status.st_ctimespec)};
#else
    const Stamp now{status.st_size, ns(status.st_mtim), ns(status.st_ctim)};
#endif
    std::unique_lock lock(mutex_);
    const Stamp then = file.stamp.value_or(now);
    if (then != now && file.samples.empty()) {
      ++changes_;
    } else if (then != now) {
      lock.unlock();
      // Its permissions and its links may change.
      if (then[0] != now[0] || then[1] != now[1] || sample(fd, now[0]) != file.samples)
        return false;
      lock.lock();
    }
    file.stamp = now;
    return true;
  }

  [[nodiscard]] std::string sample(int fd, Bytes size) const {
    std::vector<std::uint8_t> pages(kSamples * kSampleBytes);
    Views views;
    for (Bytes i = 0; i < kSamples; ++i) {
      std::uint8_t* page = &pages[i * kSampleBytes];
      const auto count = pread(fd, page, kSampleBytes, size * i / kSamples);
      views.emplace_back(page, std::max<Bytes>(count, 0));
    }
    return checksum(views);
  }

  bool bypass_;
  std::deque<File> files_;
  std::unordered_map<int, Blob> blobs_;
  BriefMutex mutex_;
  int changes_ = 0;
  std::set<int> used_;
};

}  // namespace mep::pager
