// The checksum of shards and fetched files: XXH3-64, as `checksum` in shard_tools/files.py gives
// it.
#pragma once

#include <cstddef>
#include <string>

#include "views.h"

namespace mep::pager {

constexpr std::size_t kChecksumDigits = 16;

// In hex. It is empty, and so matches nothing, for 240 bytes or fewer: XXH3 has other rules for
// those, and no expert is so small.
std::string checksum(const Views& views);

}  // namespace mep::pager
