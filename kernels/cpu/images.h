// What follows the collate kernel on a batch of images. See kernels/resize.py and adjust.py.
#pragma once

#include <atomic>
#include <new>

#include "augment.h"

namespace fastbatch {

enum class Mode { kNearest, kNearestExact, kBilinear, kBicubic };

struct Resize {
  i64 channels;
  std::array<i64, 2> given, size;
  Mode mode;
  bool antialias;
  u32 word;
  std::vector<i64> found;
  const std::int32_t* sizes;
  i64 choices;
  const std::uint8_t* pixels;  // may be null
  i64 pixel_count;
};

struct Adjust {
  std::array<i64, 3> shape;
  const i64* steps;
  i64 count, width;  // of those
  const i64* choices;
  const double* values;
};

// A batch of uint8 if it is `whole`, or else of float32.
struct Pictures {
  void* data;
  i64 count;
  bool whole;
};

void resize(const Resize& step, Pictures batch, void* out, Draws draws, i64 threads);
void adjust(const Adjust& steps, Pictures batch, Draws draws, i64 threads);

// NaN stays, and the compiler makes each one instruction.
FASTBATCH_INLINE float at_least(float x, float low) { return low > x ? low : x; }
FASTBATCH_INLINE float at_most(float x, float high) { return high < x ? high : x; }
FASTBATCH_INLINE float clamped(float x, float low, float high) {
  return at_most(at_least(x, low), high);
}

// The level that a value is rounded down to. NaN gives 0.
FASTBATCH_INLINE int level_of(float x) { return int(at_most(x > 0 ? x : 0, 255)); }

// Calls `work(begin, end)` for parts of a batch whose images each take as long as moving `bytes`.
template <class Work>
void for_parts(i64 count, i64 bytes, i64 threads, Work work) {
  std::atomic<bool> failed{false};
  in_parallel(count * bytes, threads, [&](i64 part, i64 parts) {
    try {
      work(count * part / parts, count * (part + 1) / parts);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace fastbatch
