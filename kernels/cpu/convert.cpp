// Rows of one dtype -> rows of another, normalized. It rounds as torch's `to`, `sub` and `div` do.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "numbers.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define FASTBATCH_F16C
#endif

namespace fastbatch {
namespace {

#if defined(FASTBATCH_F16C)
// Every processor with AVX2 has F16C, which older compilers cannot ask for.
const bool kHasF16c = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

// Returns how many it has rounded: all but the last few. No compiler vectorizes this by itself.
__attribute__((target("avx,f16c"))) i64 round_by_f16c(const float* from, Float16* to, i64 count) {
  for (i64 k = 0; k + 8 <= count; k += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + k), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + k), halves);
  }
  return count / 8 * 8;
}
#endif

constexpr i64 kBlock = 128;

// Rounds `value(k)` into `to[k]`, for up to a block of values from `first` on.
template <class To, class Value>
FASTBATCH_INLINE void store(To* __restrict to, i64 first, i64 count, Value value) {
  i64 k = 0;
#if defined(FASTBATCH_F16C)
  if constexpr (std::is_same_v<To, Float16>) {
    if (kHasF16c && count >= 8) {
      float exact[kBlock];
      for (i64 i = 0; i < count; ++i) exact[i] = value(first + i);
      k = round_by_f16c(exact, to + first, count);
    }
  }
#endif
  for (; k < count; ++k) to[first + k] = To(value(first + k));
}

// Stores `count` values, and prefetches a line of `later` for each line of them. All at once, the
// prefetches would wait for one another, with no work to hide behind.
template <class From, class To, class Value>
FASTBATCH_INLINE void store_all(To* to, i64 count, Span later, Value value) {
  constexpr i64 kSize = sizeof(From);
  i64 first = 0;
  for (; first + kBlock <= count; first += kBlock) {
    for (i64 at = 0; at < kBlock * kSize; at += kLine) {
      FASTBATCH_PREFETCH(later.data + std::min(first * kSize + at, later.bytes));
    }
    store(to, first, kBlock, value);
  }
  store(to, first, count - first, value);
}

template <class From, class To>
FASTBATCH_VECTORIZED void convert(const Column& column, const char* source, char* out, i64 rows,
                                  Span later) {
  using Exact = std::conditional_t<std::is_arithmetic_v<To>, To, float>;
  const From* __restrict from = reinterpret_cast<const From*>(source);
  To* __restrict to = reinterpret_cast<To*>(out);
  const i64 width = column.width;
  if (column.moments.empty() || std::is_integral_v<To>) {
    return store_all<From>(to, rows * width, later, [=](i64 k) { return Exact(from[k]); });
  }
  const Exact* __restrict mean = reinterpret_cast<const Exact*>(column.moments.data());
  for (i64 row = 0; row < rows; ++row, from += width, to += width) {
    store_all<From>(to, width, later,
                    [=](i64 k) { return (Exact(from[k]) - mean[k]) / mean[width + k]; });
  }
}

template <class From>
Move converter_from(Number to) {
  if (to == Number::kFloat16) return convert<From, Float16>;
  if (to == Number::kBfloat16) return convert<From, Bfloat16>;
  if (to == Number::kFloat32) return convert<From, float>;
  if (to == Number::kFloat64) return convert<From, double>;
  if constexpr (std::is_integral_v<From>) {
    if (to == Number::kInt32) return convert<From, std::int32_t>;
    if (to == Number::kInt64) return convert<From, i64>;
  }
  return nullptr;
}

}  // namespace

Move converter(Number from, Number to) {
  Move found = nullptr;
  dispatch_all(from, [&](auto zero) { found = converter_from<decltype(zero)>(to); });
  return found;
}

}  // namespace fastbatch
