// Moves the same run of pixels in each row of one channel, and maps their values.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define FASTBATCH_AVX2
#endif

namespace fastbatch {

template <class From, class To>
struct Rows {
  const From* from;  // the run's first pixel in row 0 of the source
  To* to;
  const std::vector<int>& rows;  // of the source, for each of the output
  i64 stride, width;             // of a row of each
  i64 count, step;
  Span later;  // with each row, a piece of so many bytes is prefetched, and then the next

  FASTBATCH_INLINE void prefetch() {
    FASTBATCH_PREFETCH(later.data);
    later.data += later.bytes;
  }
};

// A map gives what becomes of a value of the data.
struct Same {
  template <class T>
  FASTBATCH_INLINE T operator()(T value) const {
    return value;
  }
};

template <class To>
struct Lookup {
  const To* values;
  const std::array<float, 4>* formula;  // may be null; see `Images` in kernels/augment.py

  FASTBATCH_INLINE To operator()(i64 value) const { return values[value]; }
};

template <class From, class To, class Map>
FASTBATCH_INLINE void move_each(Rows<From, To> run, Map map) {
  To* __restrict to = run.to;
  for (const int row : run.rows) {
    const From* from = run.from + row * run.stride;
    run.prefetch();
#pragma GCC unroll 8
    for (i64 k = 0; k < run.count; ++k, from += run.step) to[k] = map(*from);
    to += run.width;
  }
}

// Moves 16 bytes. A row is too short for a call of memcpy to pay.
template <int kStep, class T>
FASTBATCH_INLINE void move_piece(const T* from, T* to) {
  constexpr i64 kCount = 16 / sizeof(T);
  T given[kCount], moved[kCount];
  std::memcpy(given, kStep > 0 ? from : from - (kCount - 1), 16);
  for (i64 j = 0; j < kCount; ++j) moved[j] = given[kStep > 0 ? j : kCount - 1 - j];
  std::memcpy(to, moved, 16);
}

// The last piece of each row may overlap the one before.
template <int kStep, class T>
FASTBATCH_INLINE void move_pieces(Rows<T, T> run) {
  constexpr i64 kCount = 16 / sizeof(T);
  const i64 last = run.count - kCount;
  T* to = run.to;
  for (const int row : run.rows) {
    const T* from = run.from + row * run.stride;
    run.prefetch();
    move_piece<kStep>(from, to);
    for (i64 k = kCount; k < last; k += kCount) move_piece<kStep>(from + k * kStep, to + k);
    move_piece<kStep>(from + last * kStep, to + last);
    to += run.width;
  }
}

template <class T>
FASTBATCH_INLINE void move_rows(const Rows<T, T>& run, Same map) {
  if (run.count * sizeof(T) < 16 || std::abs(run.step) != 1) return move_each(run, map);
  run.step > 0 ? move_pieces<1>(run) : move_pieces<-1>(run);
}

#if defined(FASTBATCH_AVX2)
inline const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

// Eight values are computed faster than they are looked up. Compilers take the bytes apart one by
// one, where a single shuffle both widens and reverses them.
__attribute__((target("avx2"))) inline void compute_rows(Rows<std::uint8_t, u32> run,
                                                         const std::array<float, 4> formula) {
  const auto [high, low, mean, deviation] = formula;
  const __m256i rising = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i order =
      (run.step > 0 ? rising : rising ^ _mm256_set1_epi32(7)) | _mm256_set1_epi32(int(0x80808000));
  const i64 last = run.count - 8;
  float* to = reinterpret_cast<float*>(run.to);
  for (const int row : run.rows) {
    const std::uint8_t* from = run.from + row * run.stride - (run.step > 0 ? 0 : 7);
    run.prefetch();
    for (i64 next = 0; next < run.count; next += 8) {
      const i64 k = std::min(next, last);
      long long bytes;
      std::memcpy(&bytes, from + k * run.step, 8);
      const __m256 x = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(_mm256_set1_epi64x(bytes), order));
      _mm256_storeu_ps(to + k, (x * high + x * low - mean) / deviation);
    }
    to += run.width;
  }
}
#endif

template <class From, class To>
FASTBATCH_INLINE void move_rows(const Rows<From, To>& run, Lookup<To> map) {
#if defined(FASTBATCH_AVX2)
  if constexpr (sizeof(From) == 1 && sizeof(To) == 4) {
    if (kHasAvx2 && map.formula && run.count >= 8 && std::abs(run.step) == 1) {
      return compute_rows(run, *map.formula);
    }
  }
#endif
  move_each(run, map);
}

}  // namespace fastbatch
