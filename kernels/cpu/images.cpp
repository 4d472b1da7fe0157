// Crops, pads, flips, erases and converts images while it gathers them.
//
// Every step treats rows and columns apart, so the output's rows and columns are traced back to the
// source's once for each image. Pixels are then moved in runs, and the fills painted over them.
#include <algorithm>
#include <numeric>

#include "augment.h"

namespace fastbatch {
namespace {

// Calls `f` with a zero of the unsigned integer that has so many bytes.
template <class F>
void with_word(i64 bytes, F&& f) {
  if (bytes == 1) return f(std::uint8_t{});
  if (bytes == 2) return f(std::uint16_t{});
  bytes == 4 ? f(u32{}) : f(std::uint64_t{});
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

  void draw(Key key) {
    key_ = key;
    filled_ = 0;
    for (int axis : {0, 1}) {
      at_[axis].resize(images_.shape[1 + axis]);
      std::iota(at_[axis].begin(), at_[axis].end(), 0);
    }
    for (auto step = images_.steps.rbegin(); step != images_.steps.rend(); ++step) {
      if (key.passes(step->gates)) back(*step);
    }
    join(at_[1], images_.strides[2], runs_, [](int) { return true; });
  }

  // Stores `value(channel)(pixel)` for every pixel of the output.
  template <class From, class To, class Value>
  void move(const From* source, To* out, Span later, Value value) const {
    const auto [channels, height, width] = images_.shape;
    const i64 ahead = (later.bytes / (channels * height) / kLine + 1) * kLine;
    i64 fetched = 0;
    for (i64 c = 0; c < channels; ++c) {
      const auto each = value(c);
      for (i64 y = 0; y < height; ++y) {
        for (const i64 end = std::min(fetched + ahead, later.bytes); fetched < end;
             fetched += kLine) {
          FASTBATCH_PREFETCH(later.data + fetched);
        }
        const From* row = source + c * images_.strides[0] + at_[0][y] * images_.strides[1];
        for (const Run& run : runs_) {
          const From* __restrict from = row + run.from;
          To* __restrict to = out + place(c, y, run.begin);
          const auto copy = [&](auto step, auto apart) {
            const i64 count = run.end - run.begin;
#pragma GCC unroll 8
            for (i64 k = 0; k < count; ++k) to[k * apart] = each(from[k * step]);
          };
          using One = std::integral_constant<i64, 1>;
          if (images_.channels_last || std::abs(run.step) != 1) {
            copy(run.step, images_.channels_last ? channels : 1);
          } else {
            run.step == 1 ? copy(One{}, One{}) : copy(std::integral_constant<i64, -1>{}, One{});
          }
        }
      }
    }
  }

  // The earliest step first, so that the later ones cover it.
  template <class To>
  void paint(To* out) {
    const auto [channels, height, width] = images_.shape;
    const std::vector<Run> whole{{0, int(width), 0, 0}}, none;
    for (std::size_t k = filled_; k-- > 0;) {
      const Fill& fill = fills_[k];
      const bool box = fill.step->op == Op::kErase;
      join(fill.hit[1], 0, runs_, [](int hit) { return hit; });
      for (i64 y = 0; y < height; ++y) {
        for (const Run& run : fill.hit[0][y] ? box ? runs_ : whole : box ? none : runs_) {
          for (i64 c = 0; c < channels; ++c) paint(fill, c, y, run, out);
        }
      }
    }
  }

 private:
  i64 place(i64 c, i64 y, i64 x) const {
    const auto [channels, height, width] = images_.shape;
    return images_.channels_last ? (y * width + x) * channels + c : (c * height + y) * width + x;
  }

  template <class To>
  FASTBATCH_INLINE void paint(const Fill& fill, i64 c, i64 y, Run run, To* out) const {
    const Step& step = *fill.step;
    const To* values =
        reinterpret_cast<const To*>(images_.values) + c * images_.entries + step.values[0];
    const i64 apart = images_.channels_last ? images_.shape[0] : 1;
    To* to = out + place(c, y, 0);
    if (step.values[1] == 1) {
      const To value = *values;
      for (i64 x = run.begin; x < run.end; ++x) to[x * apart] = value;
      return;
    }
    const Key noise = key_.stream(step.word + 3);
    const i64 first = (c * step.size[0] + fill.at[0][y]) * step.size[1];
    for (i64 x = run.begin; x < run.end; ++x) {
      to[x * apart] = values[noise.below(u32(first + fill.at[1][x]), step.values[1])];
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
  void back(const Step& step) {
    if (step.op == Op::kFlip) {
      for (int& at : at_[step.axis]) at = int(step.size[step.axis]) - 1 - at;
      return;
    }
    Fill& fill = fills_[filled_];
    fill.step = &step;
    if (step.values[1] > 1) fill.at = at_;
    for (int axis : {0, 1}) {
      fill.hit[axis].resize(at_[axis].size());
      (step.op == Op::kErase ? erase : crop)(*this, step, axis, fill.hit[axis].data());
    }
    filled_ += step.fills() && (any(fill.hit[0]) || any(fill.hit[1]));
  }

  static bool any(const std::vector<int>& hit) { return std::count(hit.begin(), hit.end(), 1); }

  static void erase(Trace& trace, const Step& step, int axis, int* hit) {
    const i64 choice = step.choices[0] + trace.key_.below(step.word, step.choices[1]);
    const int size = trace.images_.choices[choice] >> (axis ? 0 : 16) & 0xFFFF;
    const int start = int(trace.key_.below(step.word + 1 + axis, step.size[axis] - size + 1));
    for (const int at : trace.at_[axis]) *hit++ = at >= start && at < start + size;
  }

  static void crop(Trace& trace, const Step& step, int axis, int* hit) {
    const int size = int(step.size[axis]), edge = step.padding == Padding::kSymmetric;
    const int start =
        int(step.corner[axis] + trace.key_.below(step.word + axis, step.corners[axis]));
    const bool mirrors = step.padding >= Padding::kReflect;
    for (int& at : trace.at_[axis]) {
      int moved = at + start;
      *hit++ = u32(moved) >= u32(size);
      moved = mirrors && moved < 0 ? -edge - moved : moved;
      moved = mirrors && moved >= size ? 2 * size - 2 + edge - moved : moved;
      at = std::min(std::max(moved, 0), size - 1);
    }
  }

  const Augment& images_;
  Key key_{};
  std::array<std::vector<int>, 2> at_;
  std::vector<Run> runs_;
  std::vector<Fill> fills_;
  std::size_t filled_ = 0;
};

template <class From, class To>
void augment(const Plan& plan, Part part, const Task& task) {
  const Column& column = *task.column;
  const Augment& images = *column.augment;
  const i64* samples = plan.samples();
  const auto same = [](i64) { return [](From value) { return value; }; };
  std::vector<From> moved(column.convert ? column.out_row_bytes / sizeof(To) : 0);
  Trace trace(images);
  for (i64 i = part.begin; i < part.end; ++i) {
    const auto row = [&](i64 k) { return task.source + samples[k] * column.stride_bytes; };
    const Span later{row(std::min(i + 1, part.end - 1)), column.row_bytes};
    const From* from = reinterpret_cast<const From*>(row(i));
    To* to = reinterpret_cast<To*>(task.out + i * column.out_row_bytes);
    trace.draw((*task.draws)[i]);
    if (column.convert) {
      trace.move(from, moved.data(), later, same);
      const char* values = reinterpret_cast<const char*>(moved.data());
      column.convert(column, values, reinterpret_cast<char*>(to), 1, {values, 0});
    } else if (!images.lookups) {
      if constexpr (std::is_same_v<From, To>) trace.move(from, to, later, same);
    } else if constexpr (sizeof(From) <= 2) {
      trace.move(from, to, later, [&](i64 c) {
        const To* values = reinterpret_cast<const To*>(images.values) + c * images.entries;
        return [values](From value) { return values[value]; };
      });
    }
    trace.paint(to);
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
