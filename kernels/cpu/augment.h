// What is done to each sample while it is gathered. See kernels/augment.py and kernels/draws.py.
#pragma once

#include "kernels.h"

namespace fastbatch {

struct Key {
  u32 low, high;

  FASTBATCH_INLINE u32 word(u32 number) const {
    u32 x = low + number * u32(kGolden >> 32);
    x = (x ^ x >> 16) * 0x85EBCA6Bu ^ high;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }
  Key stream(u32 number) const { return {word(number), word(number + 1)}; }
  i64 below(u32 number, i64 count) const { return i64(word(number)) * count >> 32; }

  template <class T>
  FASTBATCH_INLINE T uniform(u32 number) const {
    return T(int(word(number) >> 8)) * T(0x1p-24);
  }

  bool passes(i64 number, i64 threshold) const {
    const i64 drawn = word(u32(number)) >> 1;
    return threshold >= 0 ? drawn < threshold : drawn >= ~threshold;
  }

  bool passes(const std::vector<i64>& gates) const {
    for (std::size_t k = 0; k < gates.size(); k += 2) {
      if (!passes(gates[k], gates[k + 1])) return false;
    }
    return true;
  }
};

struct Draws {
  i64 key, start, step;
  const i64* offsets;  // may be null
  i64 stride;

  Key operator[](i64 i) const {
    const std::uint64_t position = start + i * step + (offsets ? offsets[i * stride] : 0);
    const std::uint64_t mixed = split_mix(key + position * kGolden);
    return {u32(mixed), u32(mixed >> 32)};
  }
};

enum class Op {
  kCrop,
  kFlip,
  kErase,
  kRotate,
  kScale,
  kShear,
  kNegate,
  kJitter,
  kChoose,
  kShuffle,
  kFace,
  kSurface,
};
enum class Padding { kConstant, kEdge, kReflect, kSymmetric };

struct Step {
  using Pair = std::array<i64, 2>;

  Op op;
  u32 word;
  std::vector<i64> gates;
  int axis;
  Pair size, corner, corners;
  Padding padding;
  Pair values, choices;
  bool by_source;

  bool fills() const {
    return op == Op::kErase || (op == Op::kCrop && padding == Padding::kConstant);
  }
};

// `Images` if its column is dense, and else `Points`.
struct Augment {
  std::vector<Step> steps;  // the one that picks rows comes first
  const char* values;
  const std::int32_t* choices;
  i64 source;  // the level to pick from, or -1
  std::array<i64, 3> shape, strides;
  i64 data_bytes, value_bytes, entries, lookups;  // of a number of each; of a channel's values
  bool channels_last;
  std::vector<std::array<float, 4>> formulas;
};

// Each makes the rows of a part's samples, and no padding.
void augment_images(const Plan& plan, Part part, const Task& task);
void augment_points(const Plan& plan, Part part, const Task& task);

}  // namespace fastbatch
