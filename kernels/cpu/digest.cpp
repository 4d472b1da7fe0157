// Checksums at the speed of memory: the sum of products of keyed words, as in NH.
#include <cstring>

#include "kernels.h"

namespace fastbatch {
namespace {

using u64 = std::uint64_t;
constexpr u64 kStep = 0x9E3779B97F4A7C15;

// The key differs from word to word, so that words which trade places change the sum.
inline u64 term(u64 word, u64 key) {
  const u64 keyed = word ^ key;
  return u64(u32(keyed)) * u32(keyed >> 32) + word;
}

FASTBATCH_VECTORIZED u64 digest(const char* data, i64 size) {
  u64 sum = 0, key = kStep, word;
  i64 at = 0;
  for (const i64 words = size / 8; at < words; ++at, key += kStep) {
    std::memcpy(&word, data + 8 * at, 8);
    sum += term(word, key);
  }
  word = 0;
  for (at *= 8; at < size; ++at) word = word << 8 | static_cast<unsigned char>(data[at]);
  return sum + term(word, key);
}

}  // namespace

void digests(const i64* addresses, const i64* sizes, i64 count, i64* out) {
  const auto start = [&](i64 i) { return reinterpret_cast<const char*>(addresses[i]); };
  for (i64 i = 0; i < count; ++i) {
    if (i + 4 < count) FASTBATCH_PREFETCH(start(i + 4));
    out[i] = i64(digest(start(i), sizes[i]));
  }
}

}  // namespace fastbatch
