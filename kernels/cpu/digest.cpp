// Checksums at the speed of memory: within a block, a sum of products of keyed words, as in NH.
#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace fastbatch {
namespace {

using u64 = std::uint64_t;
constexpr i64 kBlockWords = 128;
constexpr i64 kAheadBytes = 4096, kLine = 64;

// Unrelated to each other: under keys in even steps, two labels moved apart would cancel out.
constexpr auto kKeys = [] {
  std::array<u64, kBlockWords> keys{};
  for (i64 i = 0; i < kBlockWords; ++i) keys[i] = split_mix(split_mix(i));
  return keys;
}();

// Goes through the ranges as if they were one, ahead of their reader.
struct Prefetcher {
  const i64 *addresses, *sizes, *last;
  i64 at = 0, end = 0;

  FASTBATCH_INLINE void advance(i64 bytes) {
    while (bytes > 0 && (at < end || sizes != last)) {
      if (at >= end) at = *addresses & -kLine, end = *addresses++ + *sizes++;
      const i64 stop = std::min(end, at + bytes);
      for (; at < stop; at += kLine, bytes -= kLine) {
        FASTBATCH_PREFETCH(reinterpret_cast<const char*>(at));
      }
    }
  }
};

FASTBATCH_VECTORIZED u64 digest(const char* data, i64 size, Prefetcher& ahead) {
  u64 state = 0;
  ahead.advance(1);  // for the line in which the range starts
  for (i64 words = size / 8; words > 0; words -= kBlockWords, state = split_mix(state)) {
    const i64 count = std::min(words, kBlockWords);
    ahead.advance(8 * count);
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
  Prefetcher ahead{addresses, sizes, sizes + count};
  ahead.advance(kAheadBytes);
  for (i64 i = 0; i < count; ++i) {
    out[i] = i64(digest(reinterpret_cast<const char*>(addresses[i]), sizes[i], ahead));
  }
}

}  // namespace fastbatch
