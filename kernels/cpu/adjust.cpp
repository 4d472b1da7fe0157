// Takes each image through all steps while it is in the cache. It is held as floats meanwhile, so
// one loop serves uint8 and float32. kernels/colors.py and adjust.py have the same arithmetic.
#include <algorithm>
#include <cmath>

#include "images.h"

namespace fastbatch {
namespace {

enum class Change {
  kNothing,
  kBrightness,
  kSaturation,
  kGray,
  kHue,
  kPosterize,
  kSolarize,
  kContrast,
  kAutocontrast,
  kEqualize,
  kSharpness,
  kBlur,
  kAffine,
};

constexpr float kLevels = float(256 - 1e-3), kShare = float(1.0 / 255);
constexpr int kSums = 32;  // kept apart, so that a reduction can use vectors

// The values of an image's choice.
struct Values {
  const double* at;
  Key key;
  u32 word;

  double drawn(int number = 0) const {
    return at[2 * number] + at[2 * number + 1] * key.uniform<double>(word + number);
  }
};

// torch's `add(alpha=)` is a fused multiply-add. Doubles give its bits on any processor.
FASTBATCH_INLINE float fused(float a, float b, float c) { return float(double(a) * b + c); }

// Combines `count` values, of which there is at least one, into `kSums` of them.
template <class Combine>
FASTBATCH_INLINE std::array<float, kSums> reduce(const float* values, i64 count, float first,
                                                 Combine combine) {
  std::array<float, kSums> each;
  each.fill(first);
  i64 k = 0;
  for (; k + kSums <= count; k += kSums) {
    for (int j = 0; j < kSums; ++j) each[j] = combine(each[j], values[k + j]);
  }
  for (; k < count; ++k) each[0] = combine(each[0], values[k]);
  return each;
}

// With `kWhole` it holds levels up to 255, and otherwise shares of 1.
template <bool kWhole>
class Image {
 public:
  explicit Image(const std::array<i64, 3>& shape)
      : channels_(shape[0]),
        height_(int(shape[1])),
        width_(int(shape[2])),
        pixels_(shape[1] * shape[2]) {}

  float* data = nullptr;

  FASTBATCH_INLINE void change(Change change, const Values& values) {
    if (change == Change::kBlur) return blur(values.at);
    if (change == Change::kAffine) return move(values);
    const double drawn = values.drawn();
    const float factor = float(drawn), rest = float(1 - drawn);
    switch (change) {
      case Change::kBrightness:
        return map([=](float x) { return finished(x * factor); });
      case Change::kSaturation:
        return blend([=](float x, float gray) { return finished(x * factor + gray * rest); });
      case Change::kGray:
        return blend([](float, float gray) { return gray; });
      case Change::kHue:
        return turn(float(6 * drawn));
      case Change::kPosterize: {
        const float scale = kWhole ? factor / 256 : factor, step = 1 / scale;
        return map([=](float x) { return at_most(float(level_of(x * scale)), factor - 1) * step; });
      }
      case Change::kSolarize:
        return map([=](float x) { return x >= factor ? kTop - x : x; });
      case Change::kContrast: {
        const float other = mean() * rest;
        return map([=](float x) { return finished(x * factor + other); });
      }
      default:
        for (float* plane = data; plane < data + channels_ * pixels_; plane += pixels_) {
          if (change == Change::kAutocontrast) stretch(plane);
          if (change == Change::kEqualize) equalize(plane);
          if (change == Change::kSharpness) sharpen(plane, rest);
        }
    }
  }

 private:
  static constexpr float kTop = kWhole ? 255 : 1;

  static FASTBATCH_INLINE float finished(float x) {
    return kWhole ? float(level_of(x)) : clamped(x, 0, 1);
  }
  static FASTBATCH_INLINE float rounded(float x) { return kWhole ? finished(x + 0.5f) : x; }

  float* spare(i64 count) {
    spare_.resize(std::max<std::size_t>(spare_.size(), count));
    return spare_.data();
  }

  template <class Function>
  FASTBATCH_INLINE void map(Function function) {
    float* const values = data;
    for (i64 k = 0, count = channels_ * pixels_; k < count; ++k) values[k] = function(values[k]);
  }

  FASTBATCH_INLINE const float* gray() {
    if (channels_ == 1) return data;
    const i64 n = pixels_;
    const float* __restrict const red = data;
    float* __restrict const made = spare(n);
    for (i64 k = 0; k < n; ++k) {
      const float x = fused(red[2 * n + k], 0.114f, fused(red[n + k], 0.587f, red[k] * 0.2989f));
      made[k] = kWhole ? float(int(x)) : x;
    }
    return made;
  }

  // Of three channels, each with the gray.
  template <class Function>
  FASTBATCH_INLINE void blend(Function function) {
    const float* __restrict const other = gray();
    for (i64 c = 0, n = pixels_; c < 3; ++c) {
      float* __restrict const plane = data + c * n;
      for (i64 k = 0; k < n; ++k) plane[k] = function(plane[k], other[k]);
    }
  }

  FASTBATCH_INLINE float mean() {
    constexpr i64 kExact =
        1 << 12;  // so few levels add up with no rounding, and floats with little
    const float* const values = gray();
    double total = 0;
    for (i64 k = 0; k < pixels_; k += kExact) {
      const auto add = [](float a, float b) { return a + b; };
      for (const float sum : reduce(values + k, std::min(kExact, pixels_ - k), 0, add))
        total += sum;
    }
    return float(total / double(pixels_));
  }

  FASTBATCH_INLINE void turn(float by) {
    const i64 n = pixels_;
    float* __restrict const reds = data, * __restrict const greens = data + n;
    float* __restrict const blues = data + 2 * n;
    for (i64 k = 0; k < n; ++k) {
      const float scale = kWhole ? kShare : 1;
      const float red = reds[k] * scale, green = greens[k] * scale, blue = blues[k] * scale;
      const float high = at_least(at_least(red, green), blue);
      const float spread = high - at_most(at_most(red, green), blue);
      const float others = green == high ? blue - red + 2 * spread : red - green + 4 * spread;
      const float sixths = (red == high ? green - blue : others) / at_least(spread, 1e-30f) + by;
      const auto channel = [=](float own) {
        const float away = std::abs(sixths - own);
        const float share = clamped(at_most(away, std::abs(6 - away)) - 1, 0, 1);
        if (kWhole) return float(int((high - share * spread) * kLevels));
        return share == 0 ? high : clamped(high - share * spread, 0, 1);
      };
      reds[k] = channel(0), greens[k] = channel(2), blues[k] = channel(4);
    }
  }

  FASTBATCH_INLINE void stretch(float* plane) {
    const i64 n = pixels_;
    const auto lows = reduce(plane, n, *plane, [](float a, float b) { return at_most(a, b); });
    const auto highs = reduce(plane, n, *plane, [](float a, float b) { return at_least(a, b); });
    const float least = *std::min_element(lows.begin(), lows.end());
    const float spread = *std::max_element(highs.begin(), highs.end()) - least;
    const float low = spread > 0 ? least : 0,
                step = spread > 0 ? spread * (kWhole ? kShare : 1) : 1;
    for (i64 k = 0; k < n; ++k) plane[k] = finished((plane[k] - low) / step);
  }

  FASTBATCH_INLINE void equalize(float* __restrict plane) {
    const i64 n = pixels_;
    places_.resize(n);
    int* __restrict const levels = places_.data();
    for (i64 k = 0; k < n; ++k) levels[k] = level_of(kWhole ? plane[k] : plane[k] * kLevels);
    u32 counts[256] = {};
    for (i64 k = 0; k < n; ++k) ++counts[levels[k]];
    int top = 255;
    while (!counts[top]) --top;
    const u32 step = u32(n - counts[top]) / 255;
    float table[256];
    for (u32 level = 0, before = step / 2; level < 256; before += counts[level++]) {
      table[level] = float(step ? std::min(before / step, 255u) : level) * (kWhole ? 1 : kShare);
    }
    for (i64 k = 0; k < n; ++k) plane[k] = table[levels[k]];
  }

  // As one long row. That spoils the first and the last column, which are then put back.
  FASTBATCH_INLINE void sharpen(float* __restrict plane, float rest) {
    const i64 n = pixels_, w = width_;
    float* __restrict const lines = spare(n + 2 * height_), * const sides = lines + n;
    for (i64 y = 0; y < height_; ++y)
      sides[2 * y] = plane[y * w], sides[2 * y + 1] = plane[y * w + w - 1];
    for (i64 k = w; k < n - w; ++k) lines[k] = plane[k - w] + plane[k] + plane[k + w];
    for (i64 k = w + 1; k < n - w - 1; ++k) {
      const float sum = lines[k - 1] + lines[k] + lines[k + 1] + 4 * plane[k];
      plane[k] += (rounded(sum * float(1.0 / 13)) - plane[k]) * rest;
    }
    for (i64 y = 0; y < height_; ++y)
      plane[y * w] = sides[2 * y], plane[y * w + w - 1] = sides[2 * y + 1];
    for (i64 k = 0; k < n; ++k) plane[k] = finished(plane[k]);
  }

  // `from` has `radius` more steps on each side.
  static FASTBATCH_INLINE void convolve(const float* __restrict from, float* __restrict to,
                                        i64 count, i64 step, int radius, const double* weights) {
    constexpr i64 kPiece = 1024;  // which stays in the first cache
    for (i64 begin = 0; begin < count; begin += kPiece) {
      const i64 end = std::min(begin + kPiece, count);
      for (i64 k = begin; k < end; ++k) to[k] = from[k] * float(weights[0]);
      for (i64 r = 1; r <= radius; ++r) {
        const float weight = float(weights[r]);
        for (i64 k = begin; k < end; ++k)
          to[k] += (from[k - r * step] + from[k + r * step]) * weight;
      }
    }
  }

  // A plane is padded, and then taken for one long row.
  FASTBATCH_INLINE void blur(const double* values) {
    const int across = int(values[0]), down = int(values[1]);
    const i64 w = width_, stride = w + 2 * across, count = height_ * stride - 2 * across;
    float* const padded = spare((2 * height_ + 2 * down) * stride);
    float* const middle = padded + (height_ + down) * stride;
    for (float* plane = data; plane < data + channels_ * pixels_; plane += pixels_) {
      for (i64 y = 0; y < height_; ++y) {
        const float* __restrict const from = plane + y * w;
        float* __restrict const row = padded + y * stride + across;
        for (i64 x = 0; x < w; ++x) row[x] = from[x] + 0.f;  // or a slow call of memcpy
        for (i64 x = 1; x <= across; ++x) row[-x] = from[x], row[w - 1 + x] = from[w - 1 - x];
      }
      convolve(padded + across, middle, count, 1, across, values + 2);
      for (i64 y = 1; y <= down; ++y) {
        std::copy_n(middle + y * stride, w, middle - y * stride);
        std::copy_n(middle + (height_ - 1 - y) * stride, w, middle + (height_ - 1 + y) * stride);
      }
      convolve(middle, padded, count, stride, down, values + 3 + across);
      for (i64 y = 0; y < height_; ++y) {
        const float* __restrict const from = padded + y * stride;
        float* __restrict const row = plane + y * w;
        for (i64 x = 0; x < w; ++x) row[x] = rounded(from[x]);
      }
    }
  }

  static std::array<float, 6> matrix_of(const Values& values) {
    constexpr double kRadian = 3.14159265358979323846 / 180;
    const double angle = values.drawn(0) * kRadian, scale = values.drawn(3);
    const double cos = std::cos(angle) / scale, sin = std::sin(angle) / scale;
    const double wide = std::tan(values.drawn(4) * kRadian),
                 tall = std::tan(values.drawn(5) * kRadian);
    const double c = tall * cos - sin, d = tall * sin + cos, a = cos + wide * c, b = sin + wide * d;
    const double x = values.at[12] + std::floor(values.drawn(1) + 0.5);
    const double y = values.at[13] + std::floor(values.drawn(2) + 0.5);
    return {float(a), float(b), float(values.at[12] - a * x - b * y),
            float(c), float(d), float(values.at[13] - c * x - d * y)};
  }

  // Each plane is copied into a frame of two pixels, where all that lies outside it is read.
  FASTBATCH_INLINE void move(const Values& values) {
    constexpr float kEven = 12582912;  // adding it rounds to the nearest integer
    const auto [a, b, e, c, d, f] = matrix_of(values);
    const bool bilinear = values.at[14], blends = values.at[15];
    const int w = width_, h = height_, stride = w + 4;
    const i64 n = pixels_, framed = i64(h + 4) * stride;
    places_.resize(n);
    int* __restrict const places = places_.data();
    float* __restrict const xs = spare(3 * n + framed), * __restrict const ys = xs + n;
    float* __restrict const covered = ys + n, * __restrict const frame = covered + n;
    for (int row = 0; row < h; ++row) {
      const float left = b * float(row) + e, top = d * float(row) + f;
      for (int column = 0; column < w; ++column) {
        const float x = a * float(column) + left, y = c * float(column) + top;
        xs[i64(row) * w + column] = at_most(x > -2 ? x : -2, float(w));
        ys[i64(row) * w + column] = at_most(y > -2 ? y : -2, float(h));
      }
    }
    for (i64 k = 0; !bilinear && k < n; ++k) {
      places[k] = (int(ys[k] + kEven - kEven) + 2) * stride + int(xs[k] + kEven - kEven) + 2;
    }
    for (i64 k = 0; bilinear && k < n; ++k) {
      const auto floor = [](float x) { return int(x) - (float(int(x)) > x); };
      const auto inside = [](float x, int size) {
        return clamped(at_most(x + 1, float(size) - x), 0, 1);
      };
      const int left = floor(xs[k]), top = floor(ys[k]);
      places[k] = (top + 2) * stride + left + 2;
      covered[k] = inside(xs[k], w) * inside(ys[k], h);
      xs[k] -= float(left), ys[k] -= float(top);
    }
    for (i64 channel = 0; channel < channels_; ++channel) {
      float* __restrict const plane = data + channel * n;
      const float fill = float(values.at[16 + channel]), outside = bilinear ? 0 : rounded(fill);
      for (i64 k = 0; k < framed; ++k) frame[k] = outside;
      for (i64 y = 0; y < h; ++y) {
        for (i64 x = 0; x < w; ++x) frame[(y + 2) * stride + x + 2] = plane[y * w + x] + 0.f;
      }
      for (i64 k = 0; !bilinear && k < n; ++k) plane[k] = frame[places[k]];
      for (i64 k = 0; bilinear && k < n; ++k) {
        const float *const at = frame + places[k], x = xs[k], y = ys[k];
        const float made = at[0] * ((1 - y) * (1 - x)) + at[1] * ((1 - y) * x) +
                           at[stride] * (y * (1 - x)) + at[stride + 1] * (y * x);
        plane[k] = rounded(blends ? (made - fill) * covered[k] + fill : made);
      }
    }
  }

  const i64 channels_;
  const int height_, width_;
  const i64 pixels_;
  std::vector<float> spare_;
  std::vector<int> places_;
};

// An image's choice at one step, or null if it is skipped.
const i64* choice_of(const Adjust& adjust, const i64* step, Key key) {
  for (i64 k = 5; k < adjust.width; k += 2) {
    if (!key.passes(step[k], step[k + 1])) return nullptr;
  }
  const i64 at =
      step[0] + key.below(u32(step[3]), step[1]) * step[2] + key.below(u32(step[4]), step[2]);
  const i64* const choice = adjust.choices + 4 * at;
  return choice[0] && key.passes(step[4] + 1, choice[3]) ? choice : nullptr;
}

template <bool kWhole>
FASTBATCH_VECTORIZED void adjust_part(const Adjust& adjust, void* batch, Draws draws, i64 begin,
                                      i64 end) {
  const i64 size = adjust.shape[0] * adjust.shape[1] * adjust.shape[2];
  std::vector<float> held(kWhole ? size : 0);
  Image<kWhole> image(adjust.shape);
  for (i64 i = begin; i < end; ++i) {
    const Key key = draws[i];
    std::uint8_t* __restrict const levels = static_cast<std::uint8_t*>(batch) + i * size;
    float* const values = image.data = kWhole ? held.data() : static_cast<float*>(batch) + i * size;
    bool is_held = false;
    for (i64 s = 0; s < adjust.count; ++s) {
      const i64* const choice = choice_of(adjust, adjust.steps + s * adjust.width, key);
      if (!choice) continue;
      for (i64 k = 0; kWhole && !is_held && k < size; ++k) values[k] = levels[k];
      is_held = kWhole;
      image.change(Change(choice[0]), {adjust.values + choice[1], key, u32(choice[2])});
    }
    for (i64 k = 0; is_held && k < size; ++k) levels[k] = std::uint8_t(int(values[k]));
  }
}

}  // namespace

void adjust(const Adjust& steps, Pictures batch, Draws draws, i64 threads) {
  const i64 bytes = 4 * steps.count * steps.shape[0] * steps.shape[1] * steps.shape[2];
  for_parts(batch.count, bytes, threads, [&](i64 begin, i64 end) {
    (batch.whole ? adjust_part<true> : adjust_part<false>)(steps, batch.data, draws, begin, end);
  });
}

}  // namespace fastbatch
