// The shuffle: positions in an epoch -> sample indices. kernels/order.py defines it.
#include <algorithm>

#include "kernels.h"

namespace fastbatch {
namespace {

constexpr int kBlock = 256;

// A round at a time over the whole block, so that each loop is a few vector instructions.
// With kNarrow, both halves fit 16 bits: the same values then take fewer steps, in 32-bit lanes.
template <bool kNarrow>
FASTBATCH_VECTORIZED void rounds(const Order& order, i64* values, int count) {
  const u32 bits = order.low_bits, mask = (1u << bits) - 1, radix = order.radix;
  const auto mix = [](u32 half, u32 key) {
    u32 x = half ^ key;
    x = (kNarrow ? half ^ (key ^ key >> 16) : x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  };
  const auto below_radix = [radix](u32 x) {
    return kNarrow ? ((x >> 16) * radix + ((x & 0xFFFF) * radix >> 16)) >> 16
                   : u32(std::uint64_t(x) * radix >> 32);
  };
  u32 low[kBlock], high[kBlock];
  for (int i = 0; i < count; ++i) {
    low[i] = u32(values[i]) & mask;
    high[i] = u32(values[i] >> bits);
  }
  for (std::size_t round = 0; round < order.keys.size(); round += 2) {
    const u32 even = order.keys[round], odd = order.keys[round + 1];
    for (int i = 0; i < count; ++i) low[i] = (low[i] + mix(high[i], even)) & mask;
    for (int i = 0; i < count; ++i) {
      const u32 sum = high[i] + below_radix(mix(low[i], odd));
      high[i] = std::min(sum, sum - radix);  // sum % radix, since the difference wraps
    }
  }
  for (int i = 0; i < count; ++i) values[i] = i64(high[i]) << bits | low[i];
}

void feistel(const Order& order, i64* values, int count) {
  const bool narrow = order.low_bits <= 16 && order.radix <= 1 << 16;
  narrow ? rounds<true>(order, values, count) : rounds<false>(order, values, count);
}

void shuffle(const Order& order, i64* out, int count) {
  i64 values[kBlock];
  int places[kBlock], walking = 0;
  const i64 n = order.n;
  feistel(order, out, count);
  for (int i = 0; i < count; ++i) {
    places[walking] = i;
    walking += out[i] >= n;
  }
  while (walking > 0) {
    for (int i = 0; i < walking; ++i) values[i] = out[places[i]];
    feistel(order, values, walking);
    int kept = 0;
    for (int i = 0; i < walking; ++i) {
      out[places[i]] = values[i];
      places[kept] = places[i];
      kept += values[i] >= n;
    }
    walking = kept;
  }
}

// Tickets -> the samples that hold them. The searches go in step, so their cache misses overlap.
void find_holders(const Order& order, i64* values, int count) {
  i64 found[kBlock] = {};
  for (i64 span = order.holders; span > 1; span -= span / 2) {
    const i64 half = span / 2;
    for (int i = 0; i < count; ++i)
      found[i] += half * (order.tickets[found[i] + half] <= values[i]);
  }
  std::copy_n(found, count, values);
}

}  // namespace

std::array<u32, 8> keys_of(std::uint64_t n, std::uint64_t seed, std::uint64_t epoch) {
  const std::uint64_t state = split_mix(split_mix(split_mix(seed) + epoch) + n);
  std::array<u32, 8> keys;
  for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = u32(split_mix(state + i * kGolden) >> 32);
  return keys;
}

void sample(const Order& order, i64 start, i64 count, i64* out) {
  const i64 step = order.step;
  for (i64 done = 0; done < count; done += kBlock) {
    const int size = int(std::min<i64>(kBlock, count - done));
    i64* values = out + done;
    for (int i = 0; i < size; ++i) values[i] = start + (done + i) * step;
    if (values[size - 1] >= order.n) values[size - 1] %= order.n;  // padding
    if (order.radix) shuffle(order, values, size);
    if (order.tickets) find_holders(order, values, size);
  }
}

}  // namespace fastbatch
