// Crops, pads, flips, erases and converts images while it gathers them.
//
// Every step treats rows and columns apart, so the output's rows and columns are traced back to the
// source's once for each image. Pixels are then moved in runs and converted, and the fills are
// painted over them.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "augment.h"
#include "rows.h"

namespace fastbatch {
namespace {

// Calls `f` with a zero of the unsigned integer that has so many bytes.
template <class F>
void with_word(i64 bytes, F&& f) {
  if (bytes == 1) return f(std::uint8_t{});
  if (bytes == 2) return f(std::uint16_t{});
  bytes == 4 ? f(u32{}) : f(std::uint64_t{});
}

template <class T, class Count>
FASTBATCH_INLINE void interleave(const T* __restrict from, T* __restrict to, Count channels,
                                 i64 pixels) {
  for (i64 k = 0; k < pixels; ++k) {
    for (i64 c = 0; c < channels; ++c) to[k * channels + c] = from[c * pixels + k];
  }
}

// Pixels `begin` to `end` of a row of the output, which come from `from` on in steps of `step`.
struct Run {
  int begin, end;
  i64 from, step;
};

// What one step fills, by the output's rows and columns.
struct Fill {
  const Step* step;
  std::array<std::vector<int>, 2> at;   // where they are at that step
  std::array<std::vector<int>, 2> hit;  // whether they lie in its box, or outside its image
};

// Where one image comes from.
class Trace {
 public:
  explicit Trace(const Augment& images) : images_(images), fills_(images.steps.size()) {}

  FASTBATCH_INLINE void draw(Key key) {
    key_ = key;
    filled_ = 0;
    for (int axis : {0, 1}) {
      at_[axis].resize(images_.shape[1 + axis]);
      std::iota(at_[axis].begin(), at_[axis].end(), 0);
    }
    for (auto step = images_.steps.rbegin(); step != images_.steps.rend(); ++step) {
      if (key.passes(step->gates)) back(*step);
    }
    for (std::size_t k = 0; k < filled_; ++k) {
      if (fills_[k].step->op == Op::kErase) continue;
      const int* hit = fills_[k].hit[1].data();
      for (int& at : at_[1]) at = *hit++ ? kPainted : at;
    }
    join(at_[1], images_.strides[2], runs_, [](int at) { return at != kPainted; });
  }

  // Makes one channel. A run at a time for all rows, so that the processor can guess how long each
  // loop is.
  template <class From, class To, class Map>
  FASTBATCH_INLINE void move(const From* plane, Span later, To* out, Map map) const {
    for (const Run run : runs_) {
      const Rows<From, To> rows{plane + run.from, out + run.begin,     at_[0],   images_.strides[1],
                                images_.shape[2], run.end - run.begin, run.step, later};
      move_rows(rows, map);
    }
  }

  // The earliest step first, so that the later ones cover it.
  template <class To>
  FASTBATCH_INLINE void paint(To* out) {
    for (std::size_t k = filled_; k-- > 0;) {
      const Fill& fill = fills_[k];
      const Run height{0, int(images_.shape[1]), 0, 0}, width{0, int(images_.shape[2]), 0, 0};
      join(fill.hit[0], 0, rows_, [](int hit) { return hit; });
      join(fill.hit[1], 0, runs_, [](int hit) { return hit; });
      if (fill.step->op == Op::kErase) {
        for (const Run& rows : rows_) {
          for (const Run& columns : runs_) paint(fill, rows, columns, out);
        }
      } else {
        for (const Run& rows : rows_) paint(fill, rows, width, out);
        for (const Run& columns : runs_) paint(fill, height, columns, out);
      }
    }
  }

 private:
  static constexpr int kPainted = -2;  // a column that needs no source; no run rises from it
  static constexpr int kNarrow = 8;    // so few columns are painted one by one

  template <class To>
  FASTBATCH_INLINE void paint(const Fill& fill, Run rows, Run columns, To* out) const {
    const Step& step = *fill.step;
    const auto [channels, height, width] = images_.shape;
    const i64 apart = images_.channels_last ? channels : 1;
    for (i64 c = 0; c < channels; ++c) {
      const To* values =
          reinterpret_cast<const To*>(images_.values) + c * images_.entries + step.values[0];
      To* plane = out + (images_.channels_last ? c : c * height * width);
      const To value = *values;
      if (step.values[1] > 1) {
        const Key noise = key_.stream(step.word + 3);
        for (i64 y = rows.begin; y < rows.end; ++y) {
          const i64 first = (c * step.size[0] + fill.at[0][y]) * step.size[1];
          for (i64 x = columns.begin; x < columns.end; ++x) {
            const i64 entry = noise.below(u32(first + fill.at[1][x]), step.values[1]);
            plane[(y * width + x) * apart] = values[entry];
          }
        }
      } else if (columns.end - columns.begin > kNarrow) {
        for (i64 y = rows.begin; y < rows.end; ++y) {
          for (i64 x = columns.begin; x < columns.end; ++x) plane[(y * width + x) * apart] = value;
        }
      } else {
        for (i64 x = columns.begin; x < columns.end; ++x) {
          for (i64 y = rows.begin; y < rows.end; ++y) plane[(y * width + x) * apart] = value;
        }
      }
    }
  }

  // Cuts `at` into the longest runs that rise evenly, by at most 1, and keeps the `wanted`.
  template <class Wanted>
  static void join(const std::vector<int>& at, i64 stride, std::vector<Run>& runs, Wanted wanted) {
    runs.clear();
    for (int begin = 0, end, size = int(at.size()); begin < size; begin = end) {
      const int step =
          stride && begin + 1 < size ? std::clamp(at[begin + 1] - at[begin], -1, 1) : 0;
      for (end = begin + 1; end < size && at[end] - at[end - 1] == step;) ++end;
      if (wanted(at[begin])) runs.push_back({begin, end, at[begin] * stride, step * stride});
    }
  }

  // Moves the rows and columns to where they were before a step.
  FASTBATCH_INLINE void back(const Step& step) {
    if (step.op == Op::kFlip) {
      const int last = int(step.size[step.axis]) - 1;
      for (int& at : at_[step.axis]) at = last - at;
      return;
    }
    Fill& fill = fills_[filled_];
    fill.step = &step;
    if (step.values[1] > 1) fill.at = at_;
    for (int axis : {0, 1}) {
      fill.hit[axis].resize(at_[axis].size());
      int* hit = fill.hit[axis].data();
      step.op == Op::kErase ? erase(step, axis, hit) : crop(step, axis, hit);
    }
    filled_ += step.fills();
  }

  void erase(const Step& step, int axis, int* hit) const {
    const i64 choice = step.choices[0] + key_.below(step.word, step.choices[1]);
    const int size = images_.choices[choice] >> (axis ? 0 : 16) & 0xFFFF;
    const int start = int(key_.below(step.word + 1 + axis, step.size[axis] - size + 1));
    for (const int at : at_[axis]) *hit++ = at >= start && at < start + size;
  }

  FASTBATCH_INLINE void crop(const Step& step, int axis, int* __restrict hit) {
    const int size = int(step.size[axis]), edge = step.padding == Padding::kSymmetric;
    const int start = int(step.corner[axis] + key_.below(step.word + axis, step.corners[axis]));
    const int mirrors = -(step.padding >= Padding::kReflect);  // all bits, or none
    for (int& at : at_[axis]) {
      int moved = at + start;
      *hit++ = u32(moved) >= u32(size);
      moved += mirrors & -(moved < 0) & (-edge - 2 * moved);
      moved += mirrors & -(moved >= size) & (2 * (size - 1 - moved) + edge);
      at = std::min(std::max(moved, 0), size - 1);
    }
  }

  const Augment& images_;
  Key key_{};
  std::array<std::vector<int>, 2> at_;
  std::vector<Run> rows_, runs_;
  std::vector<Fill> fills_;
  std::size_t filled_ = 0;
};

// Makes all channels of an image but its fills. `map_of` gives each channel's map.
template <class From, class To, class MapOf>
FASTBATCH_INLINE void move_image(const Augment& images, const Trace& trace, const From* source,
                                 Span later, To* out, std::vector<To>& planes, MapOf map_of) {
  const i64 channels = images.shape[0], pixels = images.shape[1] * images.shape[2];
  if (images.channels_last) planes.resize(channels * pixels);
  To* to = images.channels_last ? planes.data() : out;
  for (i64 c = 0; c < channels; ++c, later.data += later.bytes * images.shape[1]) {
    trace.move(source + c * images.strides[0], later, to + c * pixels, map_of(c));
  }
  if (!images.channels_last) return;
  channels == 3 ? interleave(to, out, std::integral_constant<i64, 3>{}, pixels)
                : interleave(to, out, channels, pixels);
}

template <class From, class To>
FASTBATCH_VECTORIZED void augment(const Plan& plan, Part part, const Task& task) {
  const Column& column = *task.column;
  const Augment& images = *column.augment;
  const i64* samples = plan.samples();
  std::vector<From> moved(column.convert ? column.out_row_bytes / sizeof(To) : 0), given_planes;
  std::vector<To> planes;
  Trace trace(images);
  const auto row = [&](i64 k) { return task.source + samples[k] * column.stride_bytes; };
  const i64 piece = column.row_bytes / (images.shape[0] * images.shape[1]);
  for (i64 i = part.begin; i < part.end; ++i) {
    const From* source = reinterpret_cast<const From*>(row(i));
    const Span later{row(std::min(i + 1, part.end - 1)), piece};
    char* bytes = task.out + i * column.out_row_bytes;
    To* out = reinterpret_cast<To*>(bytes);
    trace.draw((*task.draws)[i]);
    if (!images.lookups) {
      From* to = column.convert ? moved.data() : reinterpret_cast<From*>(bytes);
      move_image(images, trace, source, later, to, given_planes, [](i64) { return Same{}; });
      if (column.convert) {
        column.convert(column, reinterpret_cast<const char*>(to), bytes, 1, {bytes, 0});
      }
    } else if constexpr (sizeof(From) <= 2) {
      move_image(images, trace, source, later, out, planes, [&](i64 c) {
        return Lookup<To>{reinterpret_cast<const To*>(images.values) + c * images.entries,
                          images.formulas.empty() ? nullptr : &images.formulas[c]};
      });
    }
    trace.paint(out);
  }
}

}  // namespace

void augment_images(const Plan& plan, Part part, const Task& task) {
  const Augment& images = *task.column->augment;
  with_word(images.data_bytes, [&](auto from) {
    with_word(images.value_bytes,
              [&](auto to) { augment<decltype(from), decltype(to)>(plan, part, task); });
  });
}

}  // namespace fastbatch
