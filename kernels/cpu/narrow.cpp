// Values -> a narrower type, checked in the same pass: widening them must give the same bits.
#include <cmath>
#include <limits>
#include <type_traits>

#include "numbers.h"

namespace fastbatch {
namespace {

constexpr i64 kBlock = 1024;  // values; a failure is noticed at the end of its block

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t,
                                std::conditional_t<sizeof(T) == 4, u32, std::uint16_t>>;

// The least normal number. Processors may be set to read a smaller one as zero.
template <class T>
constexpr float kLeast = std::is_same_v<T, Float16> ? 0x1p-14f : 0x1p-126f;

// Returns the narrow value, and sets bits in `lost` unless that gives back `value`.
template <class From, class To>
FASTBATCH_INLINE To narrowed(From value, Bits<From>& lost) {
  using Exact = std::conditional_t<std::is_arithmetic_v<From>, From, float>;
  Exact given = Exact(value), back;
  To narrow(0);
  if constexpr (std::is_integral_v<From>) {
    back = Exact(narrow = To(given));
  } else if constexpr (std::is_integral_v<To>) {
    using Whole = std::conditional_t<std::is_same_v<To, u32>, i64, std::int32_t>;
    constexpr auto low = Exact(std::numeric_limits<To>::min());
    constexpr auto high = Exact(std::numeric_limits<To>::max());
    given = given > low ? given : low;  // which NaN is not
    const auto whole = Whole(given < high ? given : high);
    narrow = To(whole), back = Exact(whole);
    // -0 needs a test of its own: GCC may take the way there and back for a mere rounding.
    lost |= bit_cast<Bits<From>>(value) == Bits<From>(1) << (8 * sizeof(From) - 1);
  } else {
    // A GPU would change a NaN's bits, so it goes as zero, and fails.
    back =
        Exact(float(narrow = To(std::abs(given) >= kLeast<To> ? float(given)
                                                              : std::copysign(0.f, float(given)))));
  }
  lost |= bit_cast<Bits<From>>(From(back)) ^ bit_cast<Bits<From>>(value);
  return narrow;
}

template <class From, class To>
FASTBATCH_VECTORIZED bool narrow_all(const From* __restrict from, To* __restrict out, i64 count) {
  alignas(kLine) char unwanted[kBlock * sizeof(To)];
  for (i64 first = 0; first < count; first += kBlock, from += kBlock) {
    To* __restrict to = out ? out + first : reinterpret_cast<To*>(unwanted);
    Bits<From> lost = 0;
    const i64 size = std::min(kBlock, count - first);
    for (i64 k = 0; k < size; ++k) to[k] = narrowed<From, To>(from[k], lost);
    if (lost) return false;
  }
  return true;
}

// Whether all words are 0 or `one`. It writes a byte for each, which is 1 for the latter.
template <class Word>
FASTBATCH_VECTORIZED bool mark_ones(const Word* __restrict words, i64 count, Word one,
                                    std::uint8_t* __restrict bytes) {
  Word others = 0;
  for (i64 k = 0; k < count; ++k) {
    others |= words[k] == one ? Word(0) : words[k];
    bytes[k] = words[k] == one;
  }
  return !others;
}

// Rows of such bytes -> the place of each one's only 1, or `width` for none. It reads 8 bytes past
// them.
template <class To>
bool find_ones(const std::uint8_t* bytes, i64 rows, i64 width, To* out) {
  using Word = std::uint64_t;
  // Of eight bytes that are 0 or 1, a product has the sum in its top byte, or that of their places.
  constexpr Word kOnes = 0x0101010101010101, kPlaces = 0x0001020304050607;
  const i64 last = (width - 1) / 8 * 8;
  const Word tail = ~Word(0) >> 8 * (last + 8 - width);
  Word most = 0;
  for (i64 row = 0; row < rows; ++row, bytes += width) {
    Word ones = 0, place = 0;
    const auto add = [&](i64 k, Word mask) {
      Word word;
      std::memcpy(&word, bytes + k, 8);
      const Word own = (word & mask) * kOnes >> 56;
      ones += own, place += ((word & mask) * kPlaces >> 56) + own * k;
    };
    for (i64 k = 0; k < last; k += 8) add(k, ~Word(0));
    add(last, tail);
    most |= ones;
    if (out) out[row] = To(ones ? place : width);
  }
  return most <= 1;
}

template <class From, class To>
bool narrow_rows(const From* from, To* out, i64 count, i64 width) {
  const i64 each = 16 * kBlock / width + 1, total = count / width;
  std::vector<std::uint8_t> bytes(each * width + 8);
  for (i64 first = 0; first < total; first += each) {
    const i64 rows = std::min(each, total - first);
    const auto* words = reinterpret_cast<const Bits<From>*>(from + first * width);
    if (!mark_ones(words, rows * width, bit_cast<Bits<From>>(From(1.f)), bytes.data()))
      return false;
    if (!find_ones(bytes.data(), rows, width, out ? out + first : out)) return false;
  }
  return true;
}

}  // namespace

bool narrow(Number from, Number to, i64 one_hot, const void* values, i64 count, void* out) {
  bool holds = false;
  dispatch_all(from, [&](auto wide) {
    dispatch_all(to, [&](auto zero) {
      using From = decltype(wide);
      using To = decltype(zero);
      const From* given = static_cast<const From*>(values);
      if constexpr (sizeof(From) > 1 && std::is_unsigned_v<To> && sizeof(To) < 4) {
        if (one_hot) holds = narrow_rows(given, static_cast<To*>(out), count, one_hot);
      }
      if constexpr (sizeof(To) < sizeof(From) &&
                    (std::is_integral_v<To> || !std::is_integral_v<From>)) {
        if (!one_hot) holds = narrow_all(given, static_cast<To*>(out), count);
      }
    });
  });
  return holds;
}

}  // namespace fastbatch
