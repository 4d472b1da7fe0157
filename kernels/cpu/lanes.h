// Eight floats that are worked on at once, where the compiler has vectors.
#pragma once

#include <cstring>
#include <utility>

#include "kernels.h"

namespace fastbatch {

constexpr int kLanes = 8;

#if defined(__GNUC__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wpsabi"  // no vector is passed to a function that is not inlined
#endif

typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

template <int... kPlaces>
FASTBATCH_INLINE Lanes shuffled(const Lanes& a, const Lanes& b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPlaces...);
#else
  typedef int Places __attribute__((vector_size(4 * kLanes)));
  return __builtin_shuffle(a, b, Places{kPlaces...});
#endif
}
#else
struct Lanes {
  float each[kLanes];

  Lanes operator*(float factor) const {
    Lanes made = *this;
    for (float& value : made.each) value *= factor;
    return made;
  }
  void operator+=(const Lanes& other) {
    for (int k = 0; k < kLanes; ++k) each[k] += other.each[k];
  }
};

template <int... kPlaces>
Lanes shuffled(const Lanes& a, const Lanes& b) {
  return {{(kPlaces < kLanes ? a : b).each[kPlaces % kLanes]...}};
}
#endif

FASTBATCH_INLINE Lanes& lanes_at(float* values) { return *reinterpret_cast<Lanes*>(values); }

// Eight rows of eight, each `from_step` and `to_step` apart. AVX has each shuffle as it is.
FASTBATCH_INLINE void transpose(float* from, i64 from_step, float* to, i64 to_step) {
  Lanes pairs[kLanes], fours[kLanes];
  for (int k = 0; k < kLanes; k += 2) {
    const Lanes a = lanes_at(from + k * from_step), b = lanes_at(from + (k + 1) * from_step);
    pairs[k] = shuffled<0, 8, 1, 9, 4, 12, 5, 13>(a, b);
    pairs[k + 1] = shuffled<2, 10, 3, 11, 6, 14, 7, 15>(a, b);
  }
  for (int k = 0; k < kLanes; k += 2) {
    const Lanes a = pairs[k / 4 * 4 + k / 2 % 2], b = pairs[k / 4 * 4 + k / 2 % 2 + 2];
    fours[k] = shuffled<0, 1, 8, 9, 4, 5, 12, 13>(a, b);
    fours[k + 1] = shuffled<2, 3, 10, 11, 6, 7, 14, 15>(a, b);
  }
  for (int k = 0; k < 4; ++k) {
    lanes_at(to + k * to_step) = shuffled<0, 1, 2, 3, 8, 9, 10, 11>(fours[k], fours[k + 4]);
    lanes_at(to + (k + 4) * to_step) = shuffled<4, 5, 6, 7, 12, 13, 14, 15>(fours[k], fours[k + 4]);
  }
}

}  // namespace fastbatch
