// Cuts a run of an order into batches that are as long as their budgets allow.
#include <algorithm>

#include "kernels.h"

namespace fastbatch {

std::vector<i64> fill(const Order& order, i64 start, i64 end, i64 batch_size, const i64* costs,
                      const std::vector<i64>& budgets, i64 padded) {
  constexpr i64 kBlock = 1024;
  const i64 kinds = i64(budgets.size());
  std::vector<i64> bounds, used(kinds);  // by the batch, or if it is padded, by each of its samples
  const auto is_padded = [padded](i64 k) { return (padded >> std::min<i64>(k, 63) & 1) != 0; };
  i64 samples[kBlock], taken = batch_size;
  for (i64 first = start; first < end; first += kBlock) {
    const i64 count = std::min(kBlock, end - first);
    sample(order, first, count, samples);
    for (i64 i = 0; i < count; ++i) {
      if (i + 16 < count) FASTBATCH_PREFETCH(costs + samples[i + 16] * kinds);
      const i64* cost = costs + samples[i] * kinds;
      bool fits = taken < batch_size;
      for (i64 k = 0; fits && k < kinds; ++k) {
        fits = is_padded(k) ? std::max(cost[k], used[k]) <= budgets[k] / (taken + 1)
                            : cost[k] <= budgets[k] - used[k];
      }
      if (!fits) {
        bounds.push_back(first + i);
        std::fill(used.begin(), used.end(), taken = 0);
      }
      ++taken;
      for (i64 k = 0; k < kinds; ++k)
        used[k] = is_padded(k) ? std::max(used[k], cost[k]) : used[k] + cost[k];
    }
  }
  bounds.push_back(end);
  return bounds;
}

}  // namespace fastbatch
