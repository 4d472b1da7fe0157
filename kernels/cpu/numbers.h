// The 16-bit floats, which C++17 lacks, and every type that a `Number` names.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace fastbatch {

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

struct Bfloat16 {
  std::uint16_t bits;

  explicit Bfloat16(float value) {
    const u32 word = bit_cast<u32>(value);
    bits = std::uint16_t(value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16);
  }
  operator float() const { return bit_cast<float>(u32(bits) << 16); }
};

struct Float16 {
  std::uint16_t bits;

  explicit Float16(float value) {
    const u32 word = bit_cast<u32>(value), size = word & 0x7FFFFFFF;
    // Adding 0.5 rounds a subnormal to a multiple of 2^-24, which the low bits then count.
    const u32 tiny = bit_cast<u32>(bit_cast<float>(size) + 0.5f) - 0x3F000000;
    const u32 normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const u32 finite = size < 113u << 23 ? tiny : std::min<u32>(normal, 0x7C00);
    bits = std::uint16_t((word >> 16 & 0x8000) | (size > 0x7F800000 ? 0x7E00 : finite));
  }
  operator float() const {
    const u32 size = bits & 0x7FFF;
    const u32 wide = size < 0x400 ? bit_cast<u32>(float(int(size)) * 0x1p-24f)
                                  : (size << 13) + ((size < 0x7C00 ? 112u : 224u) << 23);
    return bit_cast<float>(wide | u32(bits & 0x8000) << 16);
  }
};

// `dispatch`, for the types that are never shifted too.
template <class F>
void dispatch_all(Number number, F&& f) {
  if (number == Number::kUint16) return f(std::uint16_t{});
  if (number == Number::kUint32) return f(u32{});
  if (number == Number::kFloat16) return f(Float16(0.f));
  if (number == Number::kBfloat16) return f(Bfloat16(0.f));
  dispatch(number, f);
}

}  // namespace fastbatch
