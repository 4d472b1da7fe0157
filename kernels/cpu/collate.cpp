// One column of a batch: gathered, concatenated and shifted in a single pass.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "kernels.h"

namespace fastbatch {
namespace {

constexpr i64 kAhead = 4;       // samples; the hardware cannot guess where the next one starts
constexpr i64 kRowsAhead = 24;  // the same for short rows
constexpr i64 kLine = 64;
constexpr i64 kPrefetchBytes = 4 * kLine;  // from there on, the hardware follows the stream
[[maybe_unused]] constexpr i64 kLongSpan = 1 << 16;

// Always inlined: GCC drops a call that does nothing but prefetch.
FASTBATCH_INLINE void prefetch(const char* source, i64 bytes, i64 most = kPrefetchBytes) {
  for (i64 at = 0; at < std::min(bytes, most); at += kLine) {
    FASTBATCH_PREFETCH(source + at);
  }
}

// For a few kilobytes from cold memory, vector moves beat the C library's `rep movsb`.
FASTBATCH_VECTORIZED void copy_span(char* to, const char* from, i64 bytes) {
#if defined(__x86_64__) && defined(__GNUC__)
  typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));
  if (bytes >= kLine && bytes <= kLongSpan) {
    const auto copy_line = [&](i64 at) {
      reinterpret_cast<Vector*>(to + at)[0] = reinterpret_cast<const Vector*>(from + at)[0];
      reinterpret_cast<Vector*>(to + at)[1] = reinterpret_cast<const Vector*>(from + at)[1];
    };
    // Between a first and a last line that overlap the others, no store straddles two lines.
    copy_line(0);
    i64 at = kLine - i64(reinterpret_cast<std::uintptr_t>(to) % kLine);
    for (; at < bytes - kLine; at += kLine) copy_line(at);
    return copy_line(bytes - kLine);
  }
#endif
  std::memcpy(to, from, bytes);
}

// In pieces of 16 bytes: for a larger constant size, GCC may pick a slow `rep movs`.
template <i64 kBytes>
inline void copy_fixed(char* to, const char* from) {
  constexpr i64 kPiece = std::min<i64>(kBytes, 16);
  char pieces[kBytes / kPiece][kPiece];
  for (i64 k = 0; k < kBytes / kPiece; ++k) std::memcpy(pieces[k], from + k * kPiece, kPiece);
  for (i64 k = 0; k < kBytes / kPiece; ++k) std::memcpy(to + k * kPiece, pieces[k], kPiece);
}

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

inline void move_rows(const Column& column, const char* from, char* to, i64 rows) {
  if (column.convert) return column.convert(column, from, to, rows);
  copy_span(to, from, rows * column.row_bytes);
}

void gather(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  const i64 bytes = column.row_bytes, stride = column.stride_bytes;
  if (!column.convert) {
    if (bytes < 2) return gather_short<1>(plan, part, bytes, stride, source, out);
    if (bytes < 4) return gather_short<2>(plan, part, bytes, stride, source, out);
    if (bytes < 8) return gather_short<4>(plan, part, bytes, stride, source, out);
    if (bytes < 16) return gather_short<8>(plan, part, bytes, stride, source, out);
    if (bytes < 32) return gather_short<16>(plan, part, bytes, stride, source, out);
    if (bytes < 64) return gather_short<32>(plan, part, bytes, stride, source, out);
    if (bytes <= 128) return gather_short<64>(plan, part, bytes, stride, source, out);
  }
  const i64 *samples = plan.samples(), count = part.end;
  for (i64 i = part.begin; i < count; ++i) {
    // A conversion reads too slowly for the hardware to fetch far enough ahead.
    const i64 most = column.convert ? 64 * kLine : kPrefetchBytes;
    if (i + kAhead < count) prefetch(source + samples[i + kAhead] * stride, bytes, most);
    move_rows(column, source + samples[i] * stride, out + i * column.out_row_bytes, 1);
  }
}

// The rows of one outer piece of the output.
inline i64 extent(const Plan& plan, const Column& column) {
  return column.capacity < 0 ? plan.total(column.level) : column.capacity;
}

// Calls `move(piece, i, from, to, rows)` for each sample `i` in each outer piece.
template <class Each>
inline void for_each_span(const Plan& plan, Part part, const Column& column, const char* source,
                          char* out, Each move) {
  const i64 *starts = plan.starts(column.level), *sources = plan.sources(column.level);
  const i64 count = part.end, row = column.row_bytes, out_row = column.out_row_bytes;
  for (i64 piece = 0; piece < column.outer; ++piece) {
    for (i64 i = part.begin; i < count; ++i) {
      if (const i64 next = i + kAhead; next < count) {
        prefetch(source + sources[next] * row, (starts[next + 1] - starts[next]) * row);
      }
      move(piece, i, source + sources[i] * row, out + starts[i] * out_row,
           starts[i + 1] - starts[i]);
    }
    source += column.stride_bytes;
    out += extent(plan, column) * out_row;
  }
}

void concatenate(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  for_each_span(
      plan, part, column, source, out,
      [&](i64, i64, const char* from, char* to, i64 rows) { move_rows(column, from, to, rows); });
  const i64 row = column.out_row_bytes, total = plan.total(column.level),
            rows = extent(plan, column);
  for (i64 piece = 0; part.last && rows > total && piece < column.outer; ++piece) {
    std::memset(out + (piece * rows + total) * row, 0, (rows - total) * row);
  }
}

// Each sample's rows, and zeros up to the longest.
void stack(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  const i64 longest = column.capacity < 0 ? plan.longest(column.level) : column.capacity;
  const i64 row = column.out_row_bytes, each = longest * row;
  if (each * plan.count() == 0) return;
  for_each_span(plan, part, column, source, out,
                [&](i64, i64 i, const char* from, char*, i64 rows) {
                  move_rows(column, from, out + i * each, rows);
                  std::memset(out + i * each + rows * row, 0, each - rows * row);
                });
  if (part.last) std::memset(out + plan.real() * each, 0, (plan.count() - plan.real()) * each);
}

// What to add to the values of sample `i`. PyG adds nothing where all of a batch's shifts are 0,
// which keeps a float's -0.0; adding -0.0 does the same.
template <class T>
inline T shift_of(const Plan& plan, i64 level, i64 i) {
  const i64* starts = plan.starts(level);
  if (std::is_floating_point_v<T> && starts[plan.real() - 1] == 0) return T(-0.0);
  return T(starts[i]);
}

template <class T>
inline T add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return T(std::make_unsigned_t<T>(a) + std::make_unsigned_t<T>(b));
  } else {
    return a + b;
  }
}

template <class T>
FASTBATCH_VECTORIZED void add_span(const T* __restrict from, T* __restrict to, i64 size, T shift) {
  for (i64 k = 0; k < size; ++k) to[k] = add(from[k], shift);
}

template <class T>
void concatenate_shifted(const Plan& plan, Part part, const Column& column, const char* source,
                         char* out) {
  const i64 width = column.row_bytes / i64(sizeof(T));
  const bool one_shift = column.shifts.size() == 1;
  for_each_span(plan, part, column, source, out,
                [&](i64 piece, i64 i, auto* src, auto* dst, i64 rows) {
                  const T* from = reinterpret_cast<const T*>(src);
                  T* to = reinterpret_cast<T*>(dst);
                  const i64 size = rows * width;
                  if (one_shift || width == 1) {
                    return add_span(from, to, size,
                                    shift_of<T>(plan, column.shifts[one_shift ? 0 : piece], i));
                  }
                  for (i64 lane = 0; lane < width; ++lane) {
                    const T shift = shift_of<T>(plan, column.shifts[piece * width + lane], i);
                    for (i64 k = lane; k < size; k += width) to[k] = add(from[k], shift);
                  }
                });
  // Padding is zeros, shifted as the last slot's: it points to the first row of the padding.
  const i64 total = plan.total(column.level), rows = extent(plan, column);
  for (i64 piece = 0; part.last && rows > total && piece < column.outer; ++piece) {
    T* to = reinterpret_cast<T*>(out) + piece * rows * width;
    for (i64 lane = 0; lane < width; ++lane) {
      const T shift = T(plan.total(column.shifts[one_shift ? 0 : piece * width + lane]));
      for (i64 row = total; row < rows; ++row) to[row * width + lane] = shift;
    }
  }
}

FASTBATCH_VECTORIZED void number_rows(const i64* starts, Part part, i64* out) {
  for (i64 i = part.begin; i < part.end; ++i) std::fill(out + starts[i], out + starts[i + 1], i);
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

void collate(const Plan& plan, Part part, const Column& column, const char* source, char* out) {
  const i64 rows = extent(plan, column), row = column.out_row_bytes;
  if (column.kind == Kind::kPtr || column.kind == Kind::kCounts || column.kind == Kind::kMask) {
    if (part.last) tabulate(plan, column, out);
  } else if (column.kind == Kind::kStack) {
    stack(plan, part, column, source, out);
  } else if (rows * column.outer * row == 0) {
    return;  // an empty tensor's address is null
  } else if (column.kind == Kind::kBatch) {
    i64* to = reinterpret_cast<i64*>(out);
    number_rows(plan.starts(column.level), part, to);
    if (part.last) std::fill(to + plan.total(column.level), to + rows, plan.count() - 1);
  } else if (column.level < 0) {
    gather(plan, part, column, source, out);
    if (part.last) std::fill(out + plan.real() * row, out + rows * row, 0);
  } else if (column.shifts.empty()) {
    concatenate(plan, part, column, source, out);
  } else {
    dispatch(column.number, [&](auto zero) {
      concatenate_shifted<decltype(zero)>(plan, part, column, source, out);
    });
  }
}

}  // namespace fastbatch
