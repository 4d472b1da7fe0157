// Replaces each value of an image by its entry in its channel's table.
#pragma once

#include <algorithm>
#include <cstring>

#include "augment.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define FASTBATCH_VBMI
#endif

namespace fastbatch {

#if defined(FASTBATCH_VBMI)
inline const bool kHasVbmi = (__builtin_cpu_init(), __builtin_cpu_supports("avx512vbmi"));

// Looks up 64 bytes at a time, and returns how many it has done. `bytes` has the first byte of all
// 256 entries, then the second, and so on: each of those tables fits in four registers.
template <int kSize>
__attribute__((target("avx512f,avx512bw,avx512vbmi"))) i64 look_up_by_vbmi(
    const std::uint8_t* bytes, const std::uint8_t* from, char* to, i64 count, Span later) {
  // Interleaving works within each quarter of a register. This order of the input makes up for it.
  static constexpr auto kOrder = [] {
    std::array<std::uint8_t, 64> order{};
    constexpr int kEach = 16 / kSize;
    for (int k = 0; k < 64; ++k) order[k] = (k % 16 / kEach * 4 + k / 16) * kEach + k % kEach;
    return order;
  }();
  const __m512i order = _mm512_loadu_si512(kOrder.data());
  for (i64 k = 0; k + 64 <= count; k += 64, to += 64 * kSize) {
    FASTBATCH_PREFETCH(later.data + std::min(k, later.bytes));
    const __m512i values = _mm512_maskz_permutexvar_epi8(-1, order, _mm512_loadu_si512(from + k));
    const __mmask64 high = _mm512_movepi8_mask(values);
    __m512i found[kSize];
    for (int b = 0; b < kSize; ++b) {
      __m512i table[4];
      for (int q = 0; q < 4; ++q) table[q] = _mm512_loadu_si512(bytes + 256 * b + 64 * q);
      found[b] = _mm512_mask_blend_epi8(high, _mm512_permutex2var_epi8(table[0], values, table[1]),
                                        _mm512_permutex2var_epi8(table[2], values, table[3]));
    }
    for (int half = 0; half < 2; ++half) {
      __m512i pairs[kSize / 2];
      for (int b = 0; b < kSize; b += 2) {
        pairs[b / 2] = half ? _mm512_unpackhi_epi8(found[b], found[b + 1])
                            : _mm512_unpacklo_epi8(found[b], found[b + 1]);
      }
      if constexpr (kSize == 2) {
        _mm512_storeu_si512(to + 64 * half, pairs[0]);
      } else {
        _mm512_storeu_si512(to + 128 * half, _mm512_unpacklo_epi16(pairs[0], pairs[1]));
        _mm512_storeu_si512(to + 128 * half + 64, _mm512_unpackhi_epi16(pairs[0], pairs[1]));
      }
    }
  }
  return count / 64 * 64;
}
#endif

template <class From, class To>
class Lookup {
 public:
  explicit Lookup(const Augment& images)
      : images_(images), pixels_(images.shape[1] * images.shape[2]) {
#if defined(FASTBATCH_VBMI)
    if (kIsNarrow && kHasVbmi && images.lookups && pixels_ >= 64) {
      bytes_.resize(images.shape[0] * sizeof(To) * 256);
      for (std::size_t line = 0; line < bytes_.size() / 256; ++line) {
        const To* values = table(line / sizeof(To));
        const int shift = line % sizeof(To) * 8;
        std::transform(values, values + 256, &bytes_[line * 256],
                       [=](To value) { return std::uint8_t(value >> shift); });
      }
    }
#endif
    planes_.resize(images.lookups && images.channels_last ? images.shape[0] * pixels_ : 0);
  }

  // `from` has one channel after another. Meanwhile `later` is prefetched.
  FASTBATCH_INLINE void operator()(const From* from, To* out, Span later) {
    const i64 channels = images_.shape[0], each = later.bytes / channels;
    To* to = planes_.empty() ? out : planes_.data();
    for (i64 c = 0; c < channels; ++c) {
      plane(c, from + c * pixels_, to + c * pixels_, {later.data + c * each, each});
    }
    if (planes_.empty()) return;
    channels == 3 ? interleave(to, out, std::integral_constant<i64, 3>{})
                  : interleave(to, out, channels);
  }

 private:
  static constexpr bool kIsNarrow = sizeof(From) == 1 && (sizeof(To) == 2 || sizeof(To) == 4);

  const To* table(i64 c) const {
    return reinterpret_cast<const To*>(images_.values) + c * images_.entries;
  }

  FASTBATCH_INLINE void plane(i64 c, const From* from, To* to, Span later) const {
    const To* values = table(c);
    const i64 count = pixels_;
    i64 k = 0;
#if defined(FASTBATCH_VBMI)
    if constexpr (kIsNarrow) {
      if (!bytes_.empty()) {
        k = look_up_by_vbmi<sizeof(To)>(&bytes_[c * sizeof(To) * 256], from,
                                        reinterpret_cast<char*>(to), count, later);
      }
    }
#endif
    for (; k + 32 <= count; k += 32) {
      FASTBATCH_PREFETCH(later.data + std::min<i64>(k * sizeof(From), later.bytes));
#pragma GCC unroll 32
      for (i64 j = k; j < k + 32; ++j) to[j] = values[from[j]];
    }
    for (; k < count; ++k) to[k] = values[from[k]];
  }

  template <class Count>
  FASTBATCH_INLINE void interleave(const To* __restrict from, To* __restrict to, Count channels) {
    const i64 count = pixels_;
    for (i64 k = 0; k < count; ++k) {
      for (i64 c = 0; c < channels; ++c) to[k * channels + c] = from[c * count + k];
    }
  }

  const Augment& images_;
  const i64 pixels_;
  std::vector<std::uint8_t> bytes_;  // the tables as `look_up_by_vbmi` takes them, if it can
  std::vector<To> planes_;
};

}  // namespace fastbatch
