// Indices -> a plan. This is the one bounds check: the kernels trust a plan.
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace fastbatch {

Plan::Plan(const i64* indices, i64 count, i64 size, const i64* selection, const i64* offsets,
           i64 levels)
    : count_(count), levels_(levels), words_(new i64[words()]) {
  i64 *given = line(0), *samples = line(1);
  for (i64 i = 0; i < count; ++i) {
    const i64 index = given[i] = indices[i];
    if (index < -size || index >= size) {
      throw std::out_of_range("Index " + std::to_string(index) + " is out of range for " +
                              std::to_string(size) + " samples.");
    }
    samples[i] = index < 0 ? index + size : index;
  }
  given[count] = samples[count] = 0;
  if (selection) {
    for (i64 i = 0; i < count; ++i) samples[i] = selection[samples[i]];
  }
  for (i64 level = 0; level < levels; ++level) {
    i64 *starts = line(2 + 2 * level), *sources = line(3 + 2 * level);
    // Unsigned: the sum of a level that only shifts may wrap, as torch's does.
    std::uint64_t total = 0;
    for (i64 i = 0; i < count; ++i) {
      const i64* offset = offsets + samples[i] * levels + level;
      starts[i] = i64(total);
      sources[i] = offset[0];
      total += std::uint64_t(offset[levels]) - std::uint64_t(offset[0]);
    }
    starts[count] = i64(total);
    sources[count] = 0;
  }
}

}  // namespace fastbatch
