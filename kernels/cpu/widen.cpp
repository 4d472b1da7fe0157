// Compact columns, widened as they are gathered: narrow integers, and one-hot rows.
#include <type_traits>

#include "numbers.h"
#include "spans.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define FASTBATCH_AVX2
#endif

namespace fastbatch {
namespace {

// Each has `move`, for `kCount` values.
template <class From, class To>
struct Plain {
  static constexpr i64 kCount = 8;

  static FASTBATCH_INLINE void move(const From* from, To* to, To shift) {
    for (i64 k = 0; k < kCount; ++k) to[k] = add(To(from[k]), shift);
  }
};

#if defined(FASTBATCH_AVX2)
// Compilers widen in steps of two, with a shuffle for each, where one instruction does it all.
template <class From, class To>
struct Avx2 {
  static constexpr i64 kCount = 32 / sizeof(To);

  __attribute__((target("avx2"))) static inline void move(const From* from, To* to, To shift) {
    constexpr bool kSigned = std::is_signed_v<From>;
    __m128i given;
    if constexpr (kCount * sizeof(From) == 4) {
      int word;
      std::memcpy(&word, from, 4);
      given = _mm_cvtsi32_si128(word);
    } else {
      const auto at = reinterpret_cast<const __m128i*>(from);
      given = kCount * sizeof(From) == 8 ? _mm_loadl_epi64(at) : _mm_loadu_si128(at);
    }
    __m256i wide;
    if constexpr (sizeof(To) == 8) {
      if (sizeof(From) == 1)
        wide = kSigned ? _mm256_cvtepi8_epi64(given) : _mm256_cvtepu8_epi64(given);
      if (sizeof(From) == 2)
        wide = kSigned ? _mm256_cvtepi16_epi64(given) : _mm256_cvtepu16_epi64(given);
      if (sizeof(From) == 4)
        wide = kSigned ? _mm256_cvtepi32_epi64(given) : _mm256_cvtepu32_epi64(given);
      wide = _mm256_add_epi64(wide, _mm256_set1_epi64x(shift));
    } else {
      if (sizeof(From) == 1)
        wide = kSigned ? _mm256_cvtepi8_epi32(given) : _mm256_cvtepu8_epi32(given);
      if (sizeof(From) == 2)
        wide = kSigned ? _mm256_cvtepi16_epi32(given) : _mm256_cvtepu16_epi32(given);
      wide = std::is_integral_v<To> ? _mm256_add_epi32(wide, _mm256_set1_epi32(int(shift)))
                                    : _mm256_castps_si256(_mm256_cvtepi32_ps(wide));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), wide);
  }
};
#endif

// Like `move_loosely`, it may pass a span's end by less than `kSteps` moves, if there is `slack`.
template <class Way, i64 kSteps, class From, class To>
inline void widen_span(const From* from, To* to, i64 count, i64 slack, To shift) {
  constexpr i64 kBlock = kSteps * Way::kCount;
  const i64 end = slack >= kBlock ? count : count - count % kBlock;
  i64 k = 0;
  for (; k < end; k += kBlock) {
    for (i64 at = 0; at < kBlock; at += Way::kCount) Way::move(from + k + at, to + k + at, shift);
  }
  for (; k < count; ++k) to[k] = add(To(from[k]), shift);
}

template <class Way, class From, class To>
inline void widen_all(const Plan& plan, Part part, const Column& column, const i64* shifts,
                      const char* source, char* out) {
  const From* const from = reinterpret_cast<const From*>(source);
  To* const to = reinterpret_cast<To*>(out);
  const i64 width = column.width;
  if (column.level < 0) {
    const i64 *samples = plan.samples(), stride = column.stride_bytes / i64(sizeof(From));
    for (i64 i = part.begin; i < part.end; ++i) {
      const i64 later = samples[std::min(i + kRowsAhead, part.end - 1)];
      prefetch({source + later * column.stride_bytes, column.row_bytes});
      widen_span<Way, 1>(from + samples[i] * stride, to + i * width, width, 0, To(0));
    }
    return;
  }
  const i64 *starts = plan.starts(column.level), *sources = plan.sources(column.level);
  const i64 size = column.stride_bytes / i64(sizeof(From)), end = starts[part.end] * width;
  for (i64 i = part.begin; i < part.end; ++i) {
    const i64 next = std::min(i + kAhead, part.end - 1), first = sources[i] * width;
    const i64 at = starts[i] * width, count = starts[i + 1] * width - at;
    const char* const later = source + sources[next] * column.row_bytes;
    FASTBATCH_PREFETCH(later);
    FASTBATCH_PREFETCH(later + kLine);
    const i64 slack = std::min(size - first, end - at) - count;
    widen_span<Way, 8>(from + first, to + at, count, slack, To(shifts ? shifts[i] : 0));
  }
}

#if defined(FASTBATCH_AVX2)
template <class From, class To>
__attribute__((target("avx2"), flatten)) void widen_avx2(const Plan& plan, Part part,
                                                         const Column& column, const i64* shifts,
                                                         const char* source, char* out) {
  widen_all<Avx2<From, To>, From, To>(plan, part, column, shifts, source, out);
}
#endif

template <class From, class To>
Widen widener_to() {
  if constexpr (std::is_integral_v<From> && sizeof(From) < sizeof(To)) {
#if defined(FASTBATCH_AVX2)
    if (__builtin_cpu_init(), __builtin_cpu_supports("avx2")) return widen_avx2<From, To>;
#endif
    return widen_all<Plain<From, To>, From, To>;
  }
  return nullptr;
}

template <class From, class To>
void one_hot(const Column& column, const char* source, char* out, i64 rows, Span) {
  const From* places = reinterpret_cast<const From*>(source);
  const i64 width = column.width;
  To* to = reinterpret_cast<To*>(out);
  const To values[] = {To(0.f), To(1.f)};
  if (rows) std::memset(out, 0, rows * column.out_row_bytes);
  for (i64 row = 0; row < rows; ++row, to += width) {
    const i64 place = places[row];
    to[std::min(place, width - 1)] = values[place < width];
  }
}

}  // namespace

Widen widener(Number from, Number to) {
  Widen found = nullptr;
  dispatch_all(from, [&](auto zero) {
    if (to == Number::kInt32) found = widener_to<decltype(zero), std::int32_t>();
    if (to == Number::kInt64) found = widener_to<decltype(zero), i64>();
    if (to == Number::kFloat32) found = widener_to<decltype(zero), float>();
  });
  return found;
}

Move one_hot_mover(Number from, Number to) {
  Move found = nullptr;
  dispatch_all(to, [&](auto zero) {
    if (from == Number::kUint8) found = one_hot<std::uint8_t, decltype(zero)>;
    if (from == Number::kUint16) found = one_hot<std::uint16_t, decltype(zero)>;
  });
  return found;
}

}  // namespace fastbatch
