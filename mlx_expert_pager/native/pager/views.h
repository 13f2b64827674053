// Pieces of memory that stand for one run of bytes, as an expert's tensors do in their slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace mep::pager {

using Bytes = std::int64_t;
using Views = std::vector<std::span<std::uint8_t>>;  // Laid end to end.

inline Bytes size_of(const Views& views) {
  Bytes size = 0;
  for (const auto& view : views) size += static_cast<Bytes>(view.size());
  return size;
}

inline Views cut(const Views& views, Bytes start, Bytes length) {
  Views pieces;
  for (const auto& view : views) {
    const auto size = static_cast<Bytes>(view.size());
    const Bytes low = std::max<Bytes>(start, 0), high = std::min(start + length, size);
    if (low < high) pieces.push_back(view.subspan(low, high - low));
    start -= size;
  }
  return pieces;
}

}  // namespace mep::pager
