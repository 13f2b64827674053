// XXH3-64, from the library inside Python's xxhash package, which wrote the checksums.
#pragma once

#include <dlfcn.h>

#include <array>
#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace mep::pager {

using Views = std::vector<std::span<std::uint8_t>>;  // Laid end to end.

class Checksum {
 public:
  static constexpr std::size_t kDigits = 16;

  explicit Checksum(const std::string& library) {
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    find(handle, "XXH3_createState", create_);
    find(handle, "XXH3_freeState", free_);
    find(handle, "XXH3_64bits_reset", reset_);
    find(handle, "XXH3_64bits_digest", digest_);
    // Only x86 has the one that picks the processor's widest vectors.
    const char* widest = "XXH3_64bits_update_dispatch";
    find(handle, dlsym(handle, widest) != nullptr ? widest : "XXH3_64bits_update", update_);
  }

  std::string operator()(const Views& views) const {
    const std::unique_ptr<void, int (*)(void*)> state(create_(), free_);
    if (!state) throw std::bad_alloc();
    reset_(state.get());
    for (const auto& view : views) update_(state.get(), view.data(), view.size());
    std::array<char, kDigits + 1> hex{};
    std::snprintf(hex.data(), hex.size(), "%016" PRIx64, digest_(state.get()));
    return hex.data();
  }

 private:
  template <class Function>
  static void find(void* handle, const char* name, Function& function) {
    function = reinterpret_cast<Function>(handle != nullptr ? dlsym(handle, name) : nullptr);
    if (function == nullptr) throw std::runtime_error(std::string("xxhash has no ") + name);
  }

  void* (*create_)() = nullptr;
  int (*free_)(void*) = nullptr;
  int (*reset_)(void*) = nullptr;
  int (*update_)(void*, const void*, std::size_t) = nullptr;
  std::uint64_t (*digest_)(const void*) = nullptr;
};

}  // namespace mep::pager
