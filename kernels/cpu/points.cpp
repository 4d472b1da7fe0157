// Picks, rotates, scales and jitters the points of graphs while it gathers them.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "augment.h"

namespace fastbatch {
namespace {

constexpr int kAreaBits = 30;
constexpr i64 kFaceWords = 4;

// One order of a sample's `count` rows after another. See `shuffled` in kernels/order.py.
void shuffle(Key key, i64 count, i64 rows, i64* picked) {
  const i64 last = std::max<i64>(count, 256) - 1;
  u32 bits = 0;
  while (last >> bits) ++bits;
  Order order{count, bits / 2, u32(last >> bits / 2) + 1, {}, 1, nullptr, 0};
  for (u32 number = 0; rows > 0; rows -= count, picked += count) {
    for (u32& each : order.keys) each = key.word(number++);
    sample(order, 0, std::min(rows, count), picked);
  }
}

// A level at a time for all rows, so that their cache misses overlap.
void find_faces(Key key, const std::int32_t* faces, i64 count, i64 rows, i64* picked) {
  std::vector<std::int32_t> shares(rows);
  for (i64 j = 0; j < rows; ++j) shares[j] = key.word(u32(3 * j)) >> (32 - kAreaBits);
  std::fill_n(picked, rows, 0);
  for (i64 half; (half = count / 2); count -= half) {
    for (i64 j = 0; j < rows; ++j) {
      picked[j] += half & -i64(faces[(picked[j] + half) * kFaceWords] <= shares[j]);
    }
  }
}

template <i64 kBytes>
void take(const char* from, char* to, i64 bytes, const i64* picked, i64 rows) {
  const i64 size = kBytes ? kBytes : bytes;
  for (i64 j = 0; j < rows; ++j) std::memcpy(to + j * size, from + picked[j] * size, size);
}

template <class T, int D>
void place_on_faces(Key key, const T* data, const std::int32_t* faces, const i64* picked, i64 rows,
                    T* out) {
  for (i64 j = 0; j < rows; ++j, out += D) {
    const std::int32_t* face = faces + picked[j] * kFaceWords;
    const T *a = data + i64(face[1]) * D, *b = data + i64(face[2]) * D,
            *c = data + i64(face[3]) * D;
    int u = key.word(u32(3 * j + 1)) >> 8, v = key.word(u32(3 * j + 2)) >> 8;
    const int outside = -(u + v > 1 << 24);  // no branch: it would be guessed wrong half the time
    u += outside & ((1 << 24) - 2 * u), v += outside & ((1 << 24) - 2 * v);
    const T s = T(u) * T(0x1p-24), t = T(v) * T(0x1p-24);
    for (int d = 0; d < D; ++d) out[d] = a[d] + s * (b[d] - a[d]) + t * (c[d] - a[d]);
  }
}

// Points go through the steps a block at a time, with their coordinates side by side as they are
// stored. What differs by coordinate is written out for a stripe, which is whole vectors.
constexpr int kBlock = 256, kStripe = 24;
constexpr int kMargin = 8;  // a rotation reads, and does not use, values past both ends

template <class T, int D>
struct Stripe {
  T values[kStripe];

  template <class Of>
  FASTBATCH_INLINE explicit Stripe(Of of_coordinate) {
    for (int k = 0; k < kStripe; ++k) values[k] = of_coordinate(k % D);
  }
  FASTBATCH_INLINE T operator[](int k) const { return values[k]; }
};

// Sets `to[at]` to `value(at, at % kStripe)`, up to the end of the last stripe.
template <class T, class Value>
FASTBATCH_INLINE void fill(T* to, int count, Value value) {
  for (int first = 0; first < count; first += kStripe) {
    for (int k = 0; k < kStripe; ++k) to[first + k] = value(first + k, k);
  }
}

// `a` where `mask` has all bits, and `b` where it has none.
template <class T, class Word>
FASTBATCH_INLINE T either(Word mask, T a, T b) {
  Word x, y;
  std::memcpy(&x, &a, sizeof(T)), std::memcpy(&y, &b, sizeof(T));
  x = (x & mask) | (y & ~mask);
  std::memcpy(&a, &x, sizeof(T));
  return a;
}

// `number_of` gives each of the `count` values its number in its sample.
template <class T, int D, class NumberOf>
FASTBATCH_INLINE void apply(const Step& step, const T* values, Key key, NumberOf number_of,
                            int count, const T* __restrict from, T* __restrict to) {
  using Word = std::conditional_t<sizeof(T) == 4, std::int32_t, i64>;
  const auto drawn = [&](u32 k) { return values[0] + values[1] * key.uniform<T>(step.word + k); };
  if (step.op == Op::kRotate) {
    const T* angle = values + 2 * key.below(step.word, step.values[1]);
    const int a = (step.axis + 1) % 3, b = (step.axis + 2) % 3;
    const Stripe<Word, D> is_a([&](int d) { return -Word(d == a); });
    const Stripe<Word, D> is_axis([&](int d) { return -Word(d == step.axis); });
    const T cos = angle[0], sin = angle[1], *of_a = from + (b - a), *of_b = from + (a - b);
    fill(to, count, [&](int at, int k) {
      return either(is_axis[k], from[at],
                    cos * from[at] + sin * either(is_a[k], of_a[at], -of_b[at]));
    });
  } else if (step.op == Op::kScale) {
    fill(to, count, [&, scale = drawn(0)](int at, int) { return from[at] * scale; });
  } else if (step.op == Op::kShear) {
    T matrix[D][D];
    for (int k = 0; k < D * D; ++k) matrix[k / D][k % D] = drawn(k / D * 3 + k % D);
    for (int j = 0; j < count / D; ++j, from += D, to += D) {
      for (int d = 0; d < D; ++d) {
        T sum = from[d];
        for (int e = 0; e < D; ++e) sum = e == d ? sum : sum + matrix[d][e] * from[e];
        to[d] = sum;
      }
    }
  } else if (step.op == Op::kNegate) {
    const Stripe<Word, D> is_axis([&](int d) { return -Word(d == step.axis); });
    fill(to, count, [&](int at, int k) { return either(is_axis[k], -from[at], from[at]); });
  } else {
    const Key noise = key.stream(step.word);
    const Stripe<T, D> low([&](int d) { return values[2 * d]; });
    const Stripe<T, D> span([&](int d) { return values[2 * d + 1]; });
    // In one loop, each value's chain of instructions would be too long to overlap the next one's.
    for (int at = 0; at < count; ++at) to[at] = noise.uniform<T>(number_of(at));
    fill(to, count, [&](int at, int k) { return from[at] + (low[k] + span[k] * to[at]); });
  }
}

// What a thread works in. It starts as zeros, since values past the end are computed with.
template <class T>
struct Scratch {
  static constexpr int kSize = 3 * kBlock + kStripe;

  alignas(kLine) T blocks[2][kMargin + kSize + kMargin];
  u32 numbers[kSize];
};

// `from` may be `to`.
template <class T, int D>
FASTBATCH_VECTORIZED void apply_all(const Augment& points, Key key, const i64* picked, i64 rows,
                                    const T* from, T* to, Span later) {
  static thread_local Scratch<T> scratch;
  u32* numbers = scratch.numbers;
  T *given = scratch.blocks[0] + kMargin, *made = scratch.blocks[1] + kMargin;
  for (i64 first = 0; first < rows; first += kBlock, from += kBlock * D, to += kBlock * D) {
    const int count = int(std::min<i64>(kBlock, rows - first)) * D;
    const i64 row = D * sizeof(T), end = std::min((first + kBlock) * row, later.bytes);
    std::copy_n(from, count, given);
    for (i64 at = first * row; at < end; at += kLine) FASTBATCH_PREFETCH(later.data + at);
    for (const Step& step : points.steps) {
      if (step.op >= Op::kChoose || !key.passes(step.gates)) continue;
      const T* values = reinterpret_cast<const T*>(points.values) + step.values[0];
      if (picked && step.by_source) {
        for (int at = 0; at < count; ++at) numbers[at] = u32(picked[first + at / D] * D + at % D);
        apply<T, D>(step, values, key, [=](int at) { return numbers[at]; }, count, given, made);
      } else {
        const auto number_of = [start = u32(first * D)](int at) { return start + at; };
        apply<T, D>(step, values, key, number_of, count, given, made);
      }
      std::swap(given, made);
    }
    std::copy_n(given, count, to);
  }
}

// Calls `f` with a zero of the coordinates' type, and with how many a point has.
template <class F>
void with_point(const Column& column, F&& f) {
  const auto typed = [&](auto zero) {
    if (column.row_bytes == 2 * sizeof(zero)) return f(zero, std::integral_constant<int, 2>{});
    f(zero, std::integral_constant<int, 3>{});
  };
  column.augment->data_bytes == 4 ? typed(float{}) : typed(double{});
}

// Picks `rows` of the `count` that start at `first`.
void pick(const Task& task, Key key, i64 first, i64 count, i64 rows, i64* picked, char* to) {
  const Augment& points = *task.column->augment;
  const Op op = points.steps[0].op;
  const std::int32_t* faces = op >= Op::kFace ? points.choices + first * kFaceWords : nullptr;
  const i64 bytes = task.column->row_bytes;
  if (op == Op::kChoose) {
    for (i64 j = 0; j < rows; ++j) picked[j] = key.below(u32(j), count);
  } else {
    faces ? find_faces(key, faces, count, rows, picked) : shuffle(key, count, rows, picked);
  }
  if (op != Op::kSurface) {
    const auto each = bytes == 4    ? take<4>
                      : bytes == 8  ? take<8>
                      : bytes == 12 ? take<12>
                                    : take<0>;
    return each(task.source + first * bytes, to, bytes, picked, rows);
  }
  with_point(*task.column, [&](auto zero, auto dims) {
    using T = decltype(zero);
    const T* data = reinterpret_cast<const T*>(task.source);
    place_on_faces<T, dims>(key, data, faces, picked, rows, reinterpret_cast<T*>(to));
  });
}

}  // namespace

void augment_points(const Plan& plan, Part part, const Task& task) {
  const Column& column = *task.column;
  const Augment& points = *column.augment;
  const bool picks = points.source >= 0;
  const i64 level = picks ? points.source : column.level, bytes = column.row_bytes;
  const i64 *starts = plan.starts(column.level), *sources = plan.sources(level);
  const i64 length = column.length(plan);
  std::vector<i64> picked;
  for (i64 i = part.begin; i < part.end; ++i) {
    const i64 rows = starts[i + 1] - starts[i], next = std::min(i + 1, part.end - 1);
    if (!rows) continue;
    const Key key = (*task.draws)[i];
    char* to = task.out + (column.kind == Kind::kStack ? i * length : starts[i]) * bytes;
    const char* from = to;
    Span later{to, 0};
    if (picks) {
      picked.resize(rows);
      pick(task, key.stream(points.steps[0].word), sources[i], plan.rows(level, i), rows,
           picked.data(), to);
      if (points.steps.size() == 1) continue;
    } else {
      from = task.source + sources[i] * bytes;
      later = {task.source + sources[next] * bytes, plan.rows(level, next) * bytes};
    }
    with_point(column, [&](auto zero, auto dims) {
      using T = decltype(zero);
      apply_all<T, dims>(points, key, picks ? picked.data() : nullptr, rows,
                         reinterpret_cast<const T*>(from), reinterpret_cast<T*>(to), later);
    });
  }
}

}  // namespace fastbatch
