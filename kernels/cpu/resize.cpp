// Resizes a box of each image. Vectors cannot sum along a row, so eight rows at a time are turned
// into columns for that, and back.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "images.h"
#include "lanes.h"

namespace fastbatch {
namespace {

constexpr int kTries = 10, kFractionBits = 20, kOriginal = 6;
constexpr i64 kPiece = 32;  // pixels that are converted at once

struct Box {
  i64 start;  // of the image, among all pixels
  std::array<i64, 2> given, corner, size;
};

Box box_of(const Resize& step, const void* batch, i64 i, Key key) {
  Box box{i * step.channels * step.given[0] * step.given[1], step.given, {}, {}};
  bool found = !step.pixels && key.passes(step.found);
  if (!step.pixels) {
    const i64 last = step.choices - 1;
    std::copy_n(step.sizes + 2 * (found ? key.below(step.word, last) : last), 2, box.size.begin());
  } else {
    const i64* const row = static_cast<const i64*>(batch) + i * kOriginal;
    const auto side = [&](int at) { return std::max<i64>(row[at], 1); };
    box = {row[0], {side(1), side(2)}, {}, {side(3), side(4)}};
    for (int k = 0; k < kTries && !found; ++k) {
      const std::int32_t* const factors =
          step.sizes + 2 * key.below(step.word + 3 + k, step.choices);
      const auto tried = [&](int axis) {
        return ((factors[axis] * row[5] >> (2 * kFractionBits - 1)) + 1) >> 1;
      };
      const auto fits = [&](int axis) { return tried(axis) > 0 && tried(axis) <= box.given[axis]; };
      if ((found = fits(0) && fits(1))) box.size = {tried(0), tried(1)};
    }
  }
  for (int axis : {0, 1}) {
    const i64 spare = box.given[axis] - box.size[axis];
    box.corner[axis] = found ? key.below(step.word + 1 + axis, spare + 1) : spare / 2;
  }
  return box;
}

// The lines of a box that each line of the result is made of. Both tables are [count, wanted].
struct Taps {
  int count, wanted;
  std::vector<int> lines;
  std::vector<float> weights, sums;

  FASTBATCH_INLINE void make(const Resize& step, int size, int wanted_lines) {
    const int reach = std::max(int(step.mode) - 1, 0), n = wanted = wanted_lines;
    const float scale = float(size) / float(n), half = step.mode == Mode::kNearest ? 0 : 0.5f;
    const float stretch = step.antialias ? std::max(scale, 1.f) : 1, inverse = 1 / stretch;
    const float a = step.antialias ? -0.5f : -0.75f, beyond = !step.antialias;
    const float side = reach ? 0.5f - float(reach) * stretch : 0;
    count = std::max(int(std::ceil(2 * float(reach) * stretch)), 1);
    lines.resize(std::size_t(count) * n), weights.resize(lines.size()), sums.assign(n, 0);
    float* __restrict const sum = sums.data();
    for (int t = 0; t < count; ++t) {
      int* __restrict const line = lines.data() + i64(t) * n;
      float* __restrict const weight = weights.data() + i64(t) * n;
      for (int k = 0; k < n; ++k) {
        const float center = scale * (float(k) + half), start = center + side;
        const int tap = int(start) - (float(int(start)) > start) + t;
        const float x = at_most(std::abs((float(tap) + 0.5f - center) * inverse), float(reach));
        const float near = ((a + 2) * x - (a + 3)) * x * x + 1;
        const float cubic = x < 1 ? near : a * (((x - 5) * x + 8) * x - 4);
        line[k] = std::min(std::max(tap, 0), size - 1);
        weight[k] = (reach == 2 ? cubic : 1 - x) * (line[k] == tap ? 1 : beyond);
        sum[k] += weight[k];
      }
    }
    for (int t = 0; reach && t < count; ++t) {
      float* __restrict const weight = weights.data() + i64(t) * n;
      for (int k = 0; k < n; ++k) weight[k] /= sum[k];
    }
  }

  // Line `k` of the result, for `kWidth` vectors of lines that are `step` apart. `kCount` is the
  // count, or 0 for any.
  template <int kWidth, int kCount>
  FASTBATCH_INLINE void sum(int k, float* from, i64 step, float* to) const {
    const int* line = lines.data() + k;
    const float* weight = weights.data() + k;
    Lanes made[kWidth];
    for (int j = 0; j < kWidth; ++j) made[j] = lanes_at(from + *line * step + j * kLanes) * *weight;
    for (int t = kCount ? kCount : count; --t;) {
      line += wanted, weight += wanted;
      for (int j = 0; j < kWidth; ++j)
        made[j] += lanes_at(from + *line * step + j * kLanes) * *weight;
    }
    for (int j = 0; j < kWidth; ++j) lanes_at(to + j * kLanes) = made[j];
  }
};

struct Scratch {
  std::array<Taps, 2> taps;
  std::vector<float> rows, columns, resampled, middle;
};

// In whole pieces if that many can be read, since a short tail costs more than the rest.
template <class T>
FASTBATCH_INLINE void widen(const T* __restrict from, i64 count, const T* end,
                            float* __restrict to) {
  if (end - from < round_up(count, kPiece)) return void(std::copy_n(from, count, to));
  for (i64 k = 0; k < count; k += kPiece) {
    for (i64 j = 0; j < kPiece; ++j) to[k + j] = from[k + j];
  }
}

// The rows of all channels are one sequence here, so that few lanes are left over.
template <int kCount, class T>
FASTBATCH_INLINE void resample_rows(const Box& box, i64 channels, const T* image, const T* end,
                                    Scratch& s, i64 stride, bool rounds) {
  const i64 height = box.size[0], width = box.size[1], count = channels * height;
  const i64 given = round_up(width, kPiece), wanted = s.taps[1].wanted;
  s.rows.resize(std::max<std::size_t>(s.rows.size(), kLanes * std::max(given, stride)));
  s.columns.resize(s.rows.size()), s.resampled.resize(kLanes * stride);
  s.middle.resize(std::max<std::size_t>(s.middle.size(), round_up(count, kLanes) * stride));
  float *const rows = s.rows.data(), *const columns = s.columns.data();
  float* __restrict const resampled = s.resampled.data();
  const T* row = image + box.corner[0] * box.given[1] + box.corner[1];
  for (i64 first = 0, y = 0; first < count; first += kLanes) {
    for (i64 k = 0; k < std::min<i64>(kLanes, count - first); ++k) {
      for (i64 x = 0; x < width; x += 64 / sizeof(T))
        FASTBATCH_PREFETCH(row + kLanes * box.given[1] + x);
      widen(row, width, end, rows + k * given);
      row += box.given[1] * (++y < height ? 1 : (y = 0, box.given[0] - height + 1));
    }
    for (i64 x = 0; x < width; x += kLanes)
      transpose(rows + x, given, columns + x * kLanes, kLanes);
    for (int x = 0; x < wanted; ++x)
      s.taps[1].sum<1, kCount>(x, columns, kLanes, resampled + x * kLanes);
    for (i64 k = 0; rounds && k < wanted * kLanes; ++k) {
      resampled[k] = float(level_of(resampled[k] + 0.5f));
    }
    for (i64 x = 0; x < wanted; x += kLanes) {
      transpose(resampled + x * kLanes, kLanes, s.middle.data() + first * stride + x, stride);
    }
  }
}

template <int kCount, class T>
FASTBATCH_INLINE void resample_columns(i64 channels, i64 height, Scratch& s, i64 stride,
                                       T* __restrict out) {
  const i64 width = s.taps[1].wanted;
  const auto stored = [](float value) {  // two taps cannot overshoot
    return sizeof(T) > 1 ? T(value) : kCount ? T(int(value + 0.5f)) : T(level_of(value + 0.5f));
  };
  for (i64 c = 0; c < channels; ++c) {
    float* const plane = s.middle.data() + c * height * stride;
    for (int y = 0; y < s.taps[0].wanted; ++y, out += width) {
      for (i64 x = 0; x < width; x += kPiece) {
        float piece[kPiece];
        s.taps[0].sum<kPiece / kLanes, kCount>(y, plane + x, stride, piece);
        if (x + kPiece > width) {
          for (i64 j = 0; j < width - x; ++j) out[x + j] = stored(piece[j]);
        } else {
          for (i64 j = 0; j < kPiece; ++j) out[x + j] = stored(piece[j]);
        }
      }
    }
  }
}

template <class T>
FASTBATCH_INLINE void pick(const Box& box, i64 channels, const T* image, const Scratch& s, T* out) {
  for (i64 c = 0; c < channels; ++c) {
    for (const int y : s.taps[0].lines) {
      const T* const row = image + (c * box.given[0] + box.corner[0] + y) * box.given[1];
      for (const int x : s.taps[1].lines) *out++ = row[box.corner[1] + x];
    }
  }
}

template <class T>
FASTBATCH_VECTORIZED void resize_part(const Resize& step, Pictures batch, T* out, Draws draws,
                                      i64 begin, i64 end) {
  const T* const all = static_cast<const T*>(step.pixels ? (const void*)step.pixels : batch.data);
  const i64 each = step.channels * step.given[0] * step.given[1];
  const T* const last = all + (step.pixels ? step.pixel_count : batch.count * each);
  const i64 stride = round_up(step.size[1], kPiece);
  Scratch scratch;
  for (i64 i = begin; i < end; ++i) {
    const Box box = box_of(step, batch.data, i, draws[i]);
    T* const made = out + i * step.channels * step.size[0] * step.size[1];
    for (int axis : {0, 1})
      scratch.taps[axis].make(step, int(box.size[axis]), int(step.size[axis]));
    if (step.mode < Mode::kBilinear) {
      pick(box, step.channels, all + box.start, scratch, made);
    } else if (scratch.taps[0].count == 2 && scratch.taps[1].count == 2) {  // as when enlarging
      resample_rows<2>(box, step.channels, all + box.start, last, scratch, stride, false);
      resample_columns<2>(step.channels, box.size[0], scratch, stride, made);
    } else {
      const bool rounds = sizeof(T) == 1 && step.mode == Mode::kBicubic;
      resample_rows<0>(box, step.channels, all + box.start, last, scratch, stride, rounds);
      resample_columns<0>(step.channels, box.size[0], scratch, stride, made);
    }
  }
}

}  // namespace

void resize(const Resize& step, Pictures batch, void* out, Draws draws, i64 threads) {
  const i64 bytes = 8 * step.channels * step.size[0] * step.size[1];
  for_parts(batch.count, bytes, threads, [&](i64 begin, i64 end) {
    if (batch.whole)
      return resize_part(step, batch, static_cast<std::uint8_t*>(out), draws, begin, end);
    resize_part(step, batch, static_cast<float*>(out), draws, begin, end);
  });
}

}  // namespace fastbatch
