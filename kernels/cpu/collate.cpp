// One column of a batch: gathered, concatenated and shifted in a single pass.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "augment.h"
#include "spans.h"

namespace fastbatch {
namespace {

// Rows of kBytes to 2 * kBytes, as one move or two that overlap.
template <i64 kBytes>
void gather_short(const Plan& plan, Part part, i64 bytes, i64 stride, const char* source,
                  char* out) {
  const i64 *samples = plan.samples(), tail = bytes - kBytes;
  for (i64 i = part.begin; i < part.end; ++i) {
    const char* later = source + samples[std::min(i + kRowsAhead, part.end - 1)] * stride;
    FASTBATCH_PREFETCH(later);
    if (kBytes >= 32) FASTBATCH_PREFETCH(later + bytes - 1);
    const char* row = source + samples[i] * stride;
    copy_fixed<kBytes>(out + i * bytes, row);
    if (tail) copy_fixed<kBytes>(out + i * bytes + tail, row + tail);
  }
}

// Such a row ends before the hardware has begun to follow it, so all of it is prefetched.
void gather_medium(const Plan& plan, Part part, i64 bytes, i64 stride, const char* source,
                   char* out) {
  constexpr i64 kMediumAhead = 16;
  const i64* samples = plan.samples();
  for (i64 i = part.begin; i < part.end; ++i) {
    const char* later = source + samples[std::min(i + kMediumAhead, part.end - 1)] * stride;
    prefetch({later, bytes}, bytes);
    FASTBATCH_PREFETCH(later + bytes - 1);
    copy_span(out + i * bytes, source + samples[i] * stride, bytes);
  }
}

inline void move_rows(const Column& column, const char* from, char* to, i64 rows, Span later) {
  prefetch(later);
  if (column.convert) return column.convert(column, from, to, rows, later);
  copy_span(to, from, rows * column.row_bytes);
}

void gather(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  const i64 bytes = column.row_bytes, stride = column.stride_bytes;
  if (column.widen) return column.widen(plan, part, column, nullptr, source, out);
  if (!column.convert) {
    if (bytes < 2) return gather_short<1>(plan, part, bytes, stride, source, out);
    if (bytes < 4) return gather_short<2>(plan, part, bytes, stride, source, out);
    if (bytes < 8) return gather_short<4>(plan, part, bytes, stride, source, out);
    if (bytes < 16) return gather_short<8>(plan, part, bytes, stride, source, out);
    if (bytes < 32) return gather_short<16>(plan, part, bytes, stride, source, out);
    if (bytes < 64) return gather_short<32>(plan, part, bytes, stride, source, out);
    if (bytes <= 128) return gather_short<64>(plan, part, bytes, stride, source, out);
    if (bytes < 1024) return gather_medium(plan, part, bytes, stride, source, out);
  }
  const i64* samples = plan.samples();
  for (i64 i = part.begin; i < part.end; ++i) {
    const Span later{source + samples[std::min(i + kAhead, part.end - 1)] * stride, bytes};
    move_rows(column, source + samples[i] * stride, out + i * column.out_row_bytes, 1, later);
  }
}

// The rows of one outer piece of the output.
inline i64 extent(const Plan& plan, const Column& column) {
  return column.capacity < 0 ? plan.total(column.level) + column.closed : column.capacity;
}

// Calls `move(i, from, to, rows, later)` for each sample `i`, with a span to prefetch.
template <class Each>
FASTBATCH_INLINE void for_each_span(const Plan& plan, Part part, const Column& column,
                                    const char* source, char* out, Each move) {
  const i64 *starts = plan.starts(column.level), *sources = plan.sources(column.level);
  const i64 row = column.row_bytes, out_row = column.out_row_bytes;
  for (i64 i = part.begin; i < part.end; ++i) {
    const i64 next = std::min(i + kAhead, part.end - 1);
    const Span later{source + sources[next] * row, (starts[next + 1] - starts[next]) * row};
    move(i, source + sources[i] * row, out + starts[i] * out_row, starts[i + 1] - starts[i], later);
  }
}

// Joins the samples' spans of one outer piece, and adds `shifts[i]`, if given, to sample `i`'s.
// A span may overrun into the place of this part's later ones, which then overwrite it.
template <class T>
FASTBATCH_VECTORIZED void join(const Plan& plan, Part part, const Column& column, const i64* shifts,
                               const char* source, char* out) {
  const i64 row = column.row_bytes;
  const char* const source_end = source + column.stride_bytes;
  const char* const out_end = out + plan.starts(column.level)[part.end] * row;
  const auto move = [=](i64 i, const char* from, char* to, i64 rows, Span later) {
    const i64 bytes = rows * row, slack = std::min(source_end - from, out_end - to) - bytes;
    const T shift = shifts ? T(shifts[i]) : T(0);
    if (move_loosely<T>(to, {from, bytes}, slack, shift, later)) return;
    prefetch(later);
    if (!shifts) return copy_span(to, from, bytes);
    add_span(reinterpret_cast<const T*>(from), reinterpret_cast<T*>(to), bytes / i64(sizeof(T)),
             shift);
  };
  for_each_span(plan, part, column, source, out, move);
}

// Fills one outer piece with a sample after the other, and then zeros.
void concatenate(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  if (column.widen) {
    column.widen(plan, part, column, nullptr, source, out);
  } else if (column.convert) {
    for_each_span(plan, part, column, source, out,
                  [&](i64, const char* from, char* to, i64 rows, Span later) {
                    move_rows(column, from, to, rows, later);
                  });
  } else {
    join<std::int8_t>(plan, part, column, nullptr, source, out);
  }
  const i64 row = column.out_row_bytes, total = plan.total(column.level);
  if (part.last) std::fill(out + total * row, out + extent(plan, column) * row, 0);
}

// `bytes` is a whole number of values, of which `bits` has one or more.
inline void pad(char* out, i64 bytes, i64 bits) {
  if (!bits) return void(std::memset(out, 0, bytes));
  for (; bytes >= 8; bytes -= 8, out += 8) std::memcpy(out, &bits, 8);
  std::memcpy(out, &bits, bytes);
}

// Each sample's rows, padded to one length.
void stack(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  const SequencePadding padding = column.padding;
  const i64 row = column.out_row_bytes, each = column.length(plan) * row;
  if (each * plan.count() == 0) return;
  for_each_span(plan, part, column, source, out,
                [&](i64 i, const char* from, char*, i64 rows, Span later) {
                  char* const to = out + i * each;
                  const i64 lacking = each - rows * row;
                  if (!column.augment)
                    move_rows(column, from, padding.left ? to + lacking : to, rows, later);
                  pad(padding.left ? to : to + rows * row, lacking, padding.bits);
                });
  if (part.last) pad(out + plan.real() * each, (plan.count() - plan.real()) * each, padding.bits);
}

// Each sample's `[n, n]` rows, padded with zeros on both axes.
void stack_squares(const Plan& plan, Part part, const Column& column, const char* source,
                   char* out) {
  const i64 length = column.length(plan), line = length * column.out_row_bytes,
            each = length * line;
  if (each * plan.count() == 0) return;
  for_each_span(plan, part, column, source, out,
                [&](i64 i, const char* from, char*, i64, Span later) {
                  const i64 side = plan.rows(column.side, i), own = side * column.row_bytes;
                  char* const to = out + i * each;
                  prefetch(later);
                  std::memset(to, 0, each);
                  for (i64 k = 0; k < side; ++k)
                    move_rows(column, from + k * own, to + k * line, side, {from, 0});
                });
  if (part.last) pad(out + plan.real() * each, (plan.count() - plan.real()) * each, 0);
}

// A dense row or square of `T` for each sample, from its pairs of a place and a value.
template <class T, class Word>
void scatter(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  T* const rows = reinterpret_cast<T*>(out);
  const i64 length = column.length(plan), width = length * length * column.width;
  const i64 *starts = plan.starts(column.level), *sources = plan.sources(column.level);
  const Word* const pairs = reinterpret_cast<const Word*>(source);
  for (i64 i = part.begin; i < part.end; ++i) {
    const i64 next = std::min(i + 1, part.end - 1);
    prefetch({source + sources[next] * column.row_bytes,
              plan.rows(column.level, next) * column.row_bytes},
             kShortSpan / 8);
    T* const row = rows + i * width;
    const i64 side = column.side < 0 ? 1 : plan.rows(column.side, i);
    const i64 own = side * column.width, gap = (length - side) * column.width;
    const double per_line =
        1.0 / double(std::max<i64>(own, 1));  // a division would cost more than the rest
    std::fill_n(row, width, T(0));
    for (i64 k = sources[i], end = k + starts[i + 1] - starts[i]; k < end; ++k) {
      const i64 place = pairs[2 * k];
      if (place < 0 || place >= side * own) continue;
      row[place + i64((double(place) + 0.5) * per_line) * gap] = T(pairs[2 * k + 1]);
    }
  }
  if (part.last) std::fill(rows + plan.real() * width, rows + plan.count() * width, T(0));
}

// What to add to the values of sample `i`. PyG adds nothing where all of a batch's shifts are 0,
// which keeps a float's -0.0; adding -0.0 does the same.
template <class T>
inline T shift_of(const Plan& plan, i64 level, i64 i) {
  const i64* starts = plan.starts(level);
  if (std::is_floating_point_v<T> && starts[plan.real() - 1] == 0) return T(-0.0);
  return T(starts[i]);
}

// See `_spread` in kernels/reference.py.
template <class T>
FASTBATCH_VECTORIZED void spread(Spread rows, i64 total, i64 count, i64 stride, T* out) {
  constexpr i64 kBits = 32, kRows = i64(1) << 30;
  const i64 start = total + rows[0], stop = rows[1], step = rows[2];
  const i64 ratio = (std::clamp<i64>((stop - start + step - 1) / step, 1, kRows) << kBits) / count;
  for (i64 k = 0; k < count; ++k) out[k * stride] = T(start + step * (k * ratio >> kBits));
}

// The same as `concatenate`, for the outer piece number `piece` of a column with shifts.
template <class T>
void concatenate_shifted(const Plan& plan, Part part, const Column& column, i64 piece,
                         const char* source, char* out) {
  const i64 width = column.width;
  const i64 lanes = column.shifts.size() == 1 ? 1 : width;  // with shifts of their own
  const i64 first = column.shifts.size() == 1 ? 0 : piece * width;
  const i64* levels = column.shifts.data() + first;
  const auto move = [&](i64 i, const char* src, char* dst, i64 rows, Span later) {
    prefetch(later);
    const T* from = reinterpret_cast<const T*>(src);
    T* to = reinterpret_cast<T*>(dst);
    if (lanes == 1) return add_span(from, to, rows * width, shift_of<T>(plan, *levels, i));
    for (i64 lane = 0; lane < width; ++lane) {
      const T shift = shift_of<T>(plan, levels[lane], i);
      for (i64 k = lane; k < rows * width; k += width) to[k] = add(from[k], shift);
    }
  };
  if (column.widen) {
    column.widen(plan, part, column, plan.starts(*levels), source, out);
  } else if (lanes > 1 || std::is_floating_point_v<T>) {
    for_each_span(plan, part, column, source, out, move);
  } else if constexpr (std::is_integral_v<T>) {
    join<T>(plan, part, column, plan.starts(*levels), source, out);
  }
  // Padding points to the padding of the level that shifts it: with no spread, to its first row.
  const i64 total = plan.total(column.level), count = extent(plan, column) - total;
  for (i64 lane = 0; part.last && count > 0 && lane < width; ++lane) {
    const Spread rows =
        column.spread.empty() ? Spread{0, 0, 1} : column.spread[first + lane % lanes];
    spread(rows, plan.total(levels[lane % lanes]), count, width,
           reinterpret_cast<T*>(out) + total * width + lane);
  }
}

// In whole blocks, except at the end: the later samples overwrite what is too much.
FASTBATCH_VECTORIZED void number_rows(const i64* starts, Part part, i64* out) {
  constexpr i64 kBlock = 32;
  const i64 end = starts[part.end];
  i64 i = part.begin;
  for (; i < part.end && starts[i + 1] + kBlock <= end; ++i) {
    i64 *at = out + starts[i], *const stop = out + starts[i + 1];
    do at = std::fill_n(at, kBlock, i);
    while (at < stop);
  }
  for (; i < part.end; ++i) std::fill(out + starts[i], out + starts[i + 1], i);
}

template <class T>
void write_starts(const Plan& plan, const Column& column, char* out) {
  T* to = reinterpret_cast<T*>(out);
  std::copy_n(plan.starts(column.level), plan.count(), to);
  to[plan.count()] = T(extent(plan, column));
}

// A column that only restates the plan.
void tabulate(const Plan& plan, const Column& column, char* out) {
  if (column.kind == Kind::kPtr) {
    (column.out_row_bytes == 4 ? write_starts<std::int32_t> : write_starts<i64>)(plan, column, out);
  } else if (column.kind == Kind::kCounts) {
    const i64* starts = plan.starts(column.level);
    i64* to = reinterpret_cast<i64*>(out);
    for (i64 i = 0; i < plan.count(); ++i) to[i] = starts[i + 1] - starts[i];
  } else {
    const i64 real = column.level < 0 ? plan.real() : plan.total(column.level);
    std::fill(std::fill_n(out, real, 1), out + extent(plan, column), 0);
  }
}

}  // namespace

void collate(const Plan& plan, Part part, const Task& task) {
  const Column& column = *task.column;
  const char* source = task.source;
  char* out = task.out;
  const i64 rows = extent(plan, column), row = column.out_row_bytes;
  if (column.kind == Kind::kPtr || column.kind == Kind::kCounts || column.kind == Kind::kMask) {
    if (part.last) tabulate(plan, column, out);
  } else if (column.kind == Kind::kStack) {
    (column.side < 0 ? stack : stack_squares)(plan, part, column, source, out);
    if (column.augment) augment_points(plan, part, task);
  } else if (column.kind == Kind::kScatter) {
    const i64 size = row / std::max<i64>(column.width, 1);
    const auto each = [&](auto value) {
      using T = decltype(value);
      (column.row_bytes == 8 ? scatter<T, std::int32_t> : scatter<T, i64>)(plan, part, column,
                                                                           source, out);
    };
    if (size == 1) each(std::uint8_t{});
    if (size == 2) each(std::uint16_t{});
    if (size == 4) each(u32{});
    if (size == 8) each(std::uint64_t{});
  } else if (rows * column.outer * row == 0) {
    return;  // an empty tensor's address is null
  } else if (column.kind == Kind::kBatch) {
    i64* to = reinterpret_cast<i64*>(out);
    number_rows(plan.starts(column.level), part, to);
    if (part.last) std::fill(to + plan.total(column.level), to + rows, plan.count() - 1);
  } else if (column.level < 0) {
    column.augment ? augment_images(plan, part, task) : gather(plan, part, column, source, out);
    if (part.last) std::fill(out + plan.real() * row, out + rows * row, 0);
  } else {
    for (i64 piece = 0; piece < column.outer; ++piece) {
      const char* from = source + piece * column.stride_bytes;
      char* to = out + piece * rows * row;
      if (column.augment) {
        augment_points(plan, part, task);
        if (part.last) std::fill(to + plan.total(column.level) * row, to + rows * row, 0);
      } else if (column.shifts.empty()) {
        concatenate(plan, part, column, from, to);
      } else {
        dispatch(column.number, [&](auto zero) {
          concatenate_shifted<decltype(zero)>(plan, part, column, piece, from, to);
        });
      }
      if (part.last && !column.filler.empty()) {
        const char* filler = column.filler.data() + piece * rows * row;
        const i64 real = plan.total(column.level) * row;
        std::copy(filler + real, filler + rows * row, to + real);
      }
    }
  }
}

void repeat(const Plan& plan, const Task& task) {
  const Column& column = *task.column;
  const bool joined = column.kind == Kind::kCopy && column.level >= 0;
  const i64 length = column.length(plan);
  const i64 each = column.out_row_bytes * length * (column.side < 0 ? 1 : length);
  const i64 real = each * (joined ? plan.total(column.level) : plan.real());
  const i64 all = each * (joined ? extent(plan, column) : plan.count());
  for (i64 piece = 0; real && piece < column.outer; ++piece) {
    char* const out = task.out + piece * all;
    for (i64 done = real; done < all; done *= 2) {
      std::memcpy(out + done, out, std::min(done, all - done));
    }
  }
}

}  // namespace fastbatch
