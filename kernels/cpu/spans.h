// Ways to move one run of bytes.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "kernels.h"

namespace fastbatch {
namespace {

constexpr i64 kAhead = 4;       // samples; the hardware cannot guess where the next one starts
constexpr i64 kRowsAhead = 24;  // the same for short rows
constexpr i64 kVector = 32;
constexpr i64 kPrefetchBytes = 4 * kLine;  // from there on, the hardware follows the stream
[[maybe_unused]] constexpr i64 kShortSpan = 1 << 13, kLongSpan = 1 << 16;

// Always inlined: GCC drops a call that does nothing but prefetch.
FASTBATCH_INLINE void prefetch(Span span, i64 most = kPrefetchBytes) {
  for (i64 at = 0; at < std::min(span.bytes, most); at += kLine) {
    FASTBATCH_PREFETCH(span.data + at);
  }
}

// For a few kilobytes from cold memory, vector moves beat the C library's `rep movsb`.
[[maybe_unused]] FASTBATCH_VECTORIZED void copy_span(char* to, const char* from, i64 bytes) {
#if defined(__x86_64__) && defined(__GNUC__)
  typedef char Vector __attribute__((vector_size(kVector), aligned(1), may_alias));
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
  if (bytes) std::memcpy(to, from, bytes);  // an empty column's address is null
}

// In pieces of 16 bytes: for a larger constant size, GCC may pick a slow `rep movs`.
template <i64 kBytes>
inline void copy_fixed(char* to, const char* from) {
  constexpr i64 kPiece = std::min<i64>(kBytes, 16);
  char pieces[kBytes / kPiece][kPiece];
  for (i64 k = 0; k < kBytes / kPiece; ++k) std::memcpy(pieces[k], from + k * kPiece, kPiece);
  for (i64 k = 0; k < kBytes / kPiece; ++k) std::memcpy(to + k * kPiece, pieces[k], kPiece);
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

// Moves a short span of integers in whole lines, adding `shift`, and meanwhile prefetches `later`.
// With no tail to finish it has one unpredictable branch, but reads and writes up to `slack` bytes
// past the end. Returns false, having done nothing, if the span is long or the slack too small.
template <class T>
FASTBATCH_INLINE bool move_loosely([[maybe_unused]] char* to, [[maybe_unused]] Span from,
                                   [[maybe_unused]] i64 slack, [[maybe_unused]] T shift,
                                   [[maybe_unused]] Span later) {
#if defined(__GNUC__)
  using Word = std::make_unsigned_t<T>;
  typedef Word Vector __attribute__((vector_size(kVector), aligned(1), may_alias));
  if (from.bytes > kShortSpan || slack < kVector + kLine) return false;
  const auto move = [&](i64 at) {
    *reinterpret_cast<Vector*>(to + at) =
        *reinterpret_cast<const Vector*>(from.data + at) + Word(shift);
  };
  FASTBATCH_PREFETCH(later.data);
  move(0);
  // From here on the stores are aligned.
  i64 at = kVector - i64(reinterpret_cast<std::uintptr_t>(to) % kVector / sizeof(T) * sizeof(T));
  do {
    FASTBATCH_PREFETCH(later.data + std::min(at + kVector, later.bytes));
    move(at);
    move(at + kVector);
    at += kLine;
  } while (at < from.bytes);
  return true;
#else
  return false;
#endif
}

}  // namespace
}  // namespace fastbatch
