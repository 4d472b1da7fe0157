// Each sample's least and greatest value, for the checks of index fields at pack time.
#include <algorithm>
#include <limits>

#include "kernels.h"

namespace fastbatch {
namespace {

template <class T>
FASTBATCH_VECTORIZED void widen(const T* data, i64 width, const i64* offsets, i64 count, i64* lows,
                                i64* highs) {
  for (i64 i = 0; i < count; ++i) {
    i64 low = lows[i], high = highs[i];
    for (i64 k = offsets[i] * width, end = offsets[i + 1] * width; k < end; ++k) {
      low = std::min(low, i64(data[k]));
      high = std::max(high, i64(data[k]));
    }
    lows[i] = low;
    highs[i] = high;
  }
}

}  // namespace

void extremes(Number number, const void* data, i64 outer, i64 width, const i64* offsets, i64 count,
              i64* lows, i64* highs) {
  std::fill_n(lows, count, std::numeric_limits<i64>::max());
  std::fill_n(highs, count, std::numeric_limits<i64>::min());
  dispatch(number, [&](auto zero) {
    const auto* values = static_cast<const decltype(zero)*>(data);
    for (i64 part = 0; part < outer; ++part) {
      widen(values + part * offsets[count] * width, width, offsets, count, lows, highs);
    }
  });
}

}  // namespace fastbatch
