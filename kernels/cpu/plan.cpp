// Indices -> a plan. This is the one bounds check: the kernels trust a plan.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace fastbatch {

Plan::Plan(const i64* indices, i64 count, const Offsets& table, i64 slots)
    : real_(count),
      count_(std::max(count, slots)),
      levels_(table.levels),
      words_(new i64[words()]) {
  i64 *given = line(0), *samples = line(1);
  const i64 size = table.size, levels = table.levels;
  for (i64 i = 0; i < count; ++i) {
    const i64 index = given[i] = indices[i];
    if (index < -size || index >= size) {
      throw std::out_of_range("Index " + std::to_string(index) + " is out of range for " +
                              std::to_string(size) + " samples.");
    }
    samples[i] = index < 0 ? index + size : index;
  }
  std::fill(given + count, given + count_, 0);
  std::fill(samples + count, samples + count_ + 1, kNoSample);
  given[count_] = count;
  if (table.selection) {
    for (i64 i = 0; i < count; ++i) samples[i] = table.selection[samples[i]];
  }
  for (i64 level = 0; level < levels; ++level) {
    i64 *starts = line(2 + 3 * level), *sources = line(3 + 3 * level);
    // Unsigned: the sum of a level that only shifts may wrap, as torch's does.
    std::uint64_t total = 0;
    for (i64 i = 0; i < count; ++i) {
      const i64* offset = table.offsets + samples[i] * levels + level;
      starts[i] = i64(total);
      sources[i] = offset[0];
      total += std::uint64_t(offset[levels]) - std::uint64_t(offset[0]);
    }
    std::fill(starts + count, starts + count_ + 1, i64(total));
    std::fill(sources + count, sources + count_ + 1, 0);
  }
}

i64 Plan::longest(i64 level) const {
  const i64* ends = starts(level);
  i64 most = 0;
  for (i64 i = 0; i < real_; ++i) most = std::max(most, ends[i + 1] - ends[i]);
  return most;
}

void Plan::write(i64* out) const {
  out = std::copy(line(0), line(2), out);
  for (i64 level = 0; level < levels_; ++level) {
    const i64* begins = starts(level);
    i64* owners = std::copy(begins, begins + 2 * (count_ + 1), out);
    out = std::fill_n(owners, count_ + 1, 0);
    const i64 rows = total(level);
    int bits = 0;
    while (count_ && rows >> bits >= count_) ++bits;
    // Mark where each sample begins, and fill between. A level that only shifts may be in no order.
    for (i64 i = 0; i < real_; ++i) {
      const std::uint64_t k = (std::uint64_t(begins[i]) + (std::uint64_t(1) << bits) - 1) >> bits;
      if (begins[i] < rows && k <= std::uint64_t(count_)) owners[k] = i;
    }
    for (i64 k = 1; k <= count_; ++k) owners[k] = std::max(owners[k], owners[k - 1]);
  }
}

}  // namespace fastbatch
