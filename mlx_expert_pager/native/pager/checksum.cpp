// Written from XXH3's specification, since a Mac has no such library to link with. The tests hold
// it to Python's xxhash package.
#include "checksum.h"

#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace mep::pager {
namespace {

using Word = std::uint64_t;
using Lanes = std::array<Word, 8>;

constexpr Bytes kStripe = sizeof(Lanes), kStripesPerBlock = 16, kLongestShortInput = 240;
constexpr Word kSmallPrime = 0x9E3779B1, kLargePrime = 0x9E3779B185EBCA87;
constexpr Lanes kStart{0xC2B2AE3D,         kLargePrime, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                       0x85EBCA77C2B2AE63, 0x85EBCA77,  0x27D4EB2F165667C5, kSmallPrime};
// The default secret, and the offsets of the bytes of it that each stage takes.
constexpr std::array<Word, 24> kSecret{
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
constexpr Bytes kScrambleKey = 128, kLastStripeKey = 121, kMergeKey = 11;

Word word_at(const void* bytes, Bytes offset) {
  Word word = 0;
  std::memcpy(&word, static_cast<const std::uint8_t*>(bytes) + offset, sizeof word);
  return word;
}

Word secret(Bytes offset, Bytes lane) { return word_at(kSecret.data(), offset + (8 * lane)); }

inline void accumulate(Lanes& sums, const std::uint8_t* stripe, Bytes key) {
  for (Bytes lane = 0; lane < 8; ++lane) {
    const Word value = word_at(stripe, 8 * lane), keyed = value ^ secret(key, lane);
    sums[lane ^ 1] += value;
    sums[lane] += (keyed & 0xFFFFFFFF) * (keyed >> 32);
  }
}

void scramble(Lanes& sums) {
  for (Bytes lane = 0; lane < 8; ++lane) {
    sums[lane] = (sums[lane] ^ (sums[lane] >> 47) ^ secret(kScrambleKey, lane)) * kSmallPrime;
  }
}

Word merge(const Lanes& sums, Bytes size) {
  Word hash = size * kLargePrime;
  for (Bytes lane = 0; lane < 8; lane += 2) {
    const auto product = static_cast<__uint128_t>(sums[lane] ^ secret(kMergeKey, lane)) *
                         (sums[lane + 1] ^ secret(kMergeKey, lane + 1));
    hash += static_cast<Word>(product) ^ static_cast<Word>(product >> 64);
  }
  hash = (hash ^ (hash >> 37)) * 0x165667919E3779F9;
  return hash ^ (hash >> 32);
}

// A copy of a stripe that may lie across several views.
std::array<std::uint8_t, kStripe> gathered(const Views& views, Bytes start) {
  std::array<std::uint8_t, kStripe> stripe{};
  auto* next = stripe.data();
  for (const auto& piece : cut(views, start, kStripe)) {
    next = std::copy(piece.begin(), piece.end(), next);
  }
  return stripe;
}

}  // namespace

std::string checksum(const Views& views) {
  const Bytes size = size_of(views);
  if (size <= kLongestShortInput) return {};
  Lanes sums = kStart;
  Bytes stripe = 0, begin = 0;
  for (const auto& view : views) {
    const Bytes end = begin + static_cast<Bytes>(view.size());
    // Every stripe that starts in this view, but for the one with the last byte of all.
    for (Bytes at = stripe * kStripe; at < end && at + kStripe < size; at += kStripe) {
      const Bytes key = 8 * (stripe % kStripesPerBlock);
      if (at + kStripe <= end) {
        accumulate(sums, view.data() + (at - begin), key);
      } else {
        accumulate(sums, gathered(views, at).data(), key);
      }
      if (++stripe % kStripesPerBlock == 0) scramble(sums);
    }
    begin = end;
  }
  accumulate(sums, gathered(views, size - kStripe).data(), kLastStripeKey);
  std::array<char, kChecksumDigits + 1> hex{};
  std::snprintf(hex.data(), hex.size(), "%016" PRIx64, merge(sums, size));
  return hex.data();
}

}  // namespace mep::pager
