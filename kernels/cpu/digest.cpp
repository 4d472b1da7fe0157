// Checksums at the speed of memory: within a block, a sum of products of keyed words, as in NH.
#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace fastbatch {
namespace {

using u64 = std::uint64_t;
constexpr i64 kBlockWords = 128;
constexpr i64 kAheadBytes = 4096, kAheadRanges = 8;

// Unrelated to each other: under keys in even steps, two labels moved apart would cancel out.
constexpr auto kKeys = [] {
  std::array<u64, kBlockWords> keys{};
  for (i64 i = 0; i < kBlockWords; ++i) keys[i] = split_mix(split_mix(i));
  return keys;
}();

// `next` is what will be read after these bytes.
FASTBATCH_VECTORIZED u64 digest(const char* data, i64 size, const char* next, i64 next_size) {
  const char* const end = data + size;
  const i64 ahead = std::min(size, kAheadBytes);
  u64 state = 0;
  for (i64 words = size / 8; words > 0; words -= kBlockWords, state = split_mix(state)) {
    const i64 count = std::min(words, kBlockWords);
    for (i64 at = ahead - (end - data), last = at + 8 * count; at < last; at += 64) {
      if (at < next_size) FASTBATCH_PREFETCH(at < 0 ? end + at : next + at);
    }
    for (i64 i = 0; i < count; ++i) {
      u64 word;
      std::memcpy(&word, data + 8 * i, 8);
      const u64 keyed = word ^ kKeys[i];
      state += u64(u32(keyed)) * u32(keyed >> 32) + word;
    }
    data += 8 * count;
  }
  u64 tail = 0;
  for (i64 i = 0; i < size % 8; ++i) tail = tail << 8 | static_cast<unsigned char>(data[i]);
  return state + split_mix(tail);
}

}  // namespace

void digests(const i64* addresses, const i64* sizes, i64 count, i64* out) {
  const auto start = [&](i64 i) { return reinterpret_cast<const char*>(addresses[i]); };
  for (i64 i = 0, next = 0; i < count; ++i) {
    if (i + kAheadRanges < count) FASTBATCH_PREFETCH(start(i + kAheadRanges));
    // Ranges of a cache line have been seen to.
    for (next = std::max(next, i + 1); next < count && sizes[next] <= 64;) ++next;
    const bool more = next < count;
    out[i] = i64(digest(start(i), sizes[i], more ? start(next) : nullptr, more ? sizes[next] : 0));
  }
}

}  // namespace fastbatch
