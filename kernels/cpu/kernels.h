// The CPU kernels. They take addresses and sizes, and know neither Python nor torch.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

// Compiles a function twice, and lets the dynamic loader pick for this processor.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define FASTBATCH_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define FASTBATCH_VECTORIZED
#endif

#if defined(__GNUC__)
#define FASTBATCH_PREFETCH(address) __builtin_prefetch(address)
#define FASTBATCH_INLINE inline __attribute__((always_inline))
#else
#define FASTBATCH_PREFETCH(address) static_cast<void>(address)
#define FASTBATCH_INLINE inline
#endif

namespace fastbatch {

using i64 = std::int64_t;
using u32 = std::uint32_t;

constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;

// One step of SplitMix64.
constexpr std::uint64_t split_mix(std::uint64_t x) {
  x += kGolden;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// See kernels/order.py.
struct Order {
  i64 n;
  u32 low_bits, radix;  // a radix of 0 is the identity
  std::array<u32, 8> keys;
  i64 step;
  const i64* tickets;  // may be null
  i64 holders;
};

// See `keys_of` in kernels/hashes.py.
std::array<u32, 8> keys_of(std::uint64_t n, std::uint64_t seed, std::uint64_t epoch);

void sample(const Order& order, i64 start, i64 count, i64* out);

// Returns where each batch of positions `start` to `end` begins, and then `end`. `costs` is
// [samples, budgets.size()], and no sample alone exceeds a budget. `padded` has a bit for each
// budget at which each sample of a batch costs as much as its costliest.
std::vector<i64> fill(const Order& order, i64 start, i64 end, i64 batch_size, const i64* costs,
                      const std::vector<i64>& budgets, i64 padded);

// See Table in kernels/table.py.
struct Offsets {
  i64 size;
  const i64* selection;  // may be null
  const i64* offsets;
  i64 levels;
};

constexpr i64 kNoSample = -(i64(1) << 62) - 1;  // out of any table's range

// Where each sample of a batch comes from and goes to. It is int64 [2 + 3 * levels, count + 1]:
// the indices; the samples that they stand for; and for each level, the samples' starts in the
// batch (with the total at the end), their starts in the table, and the owners.
//
// The Triton kernels use the same layout, and only they need the owners, which spare each tile a
// search. Owner `k` is the sample that holds row `k << bits`, or else the last row, where `bits` is
// the least with `total >> bits < count`.
//
// A padded plan has `slots` places. Those past the indices hold kNoSample and have no rows. Its
// first line ends with the number of indices.
class Plan {
 public:
  // Throws std::out_of_range for an index outside [-size, size).
  Plan(const i64* indices, i64 count, const Offsets& table, i64 slots);

  i64 real() const { return real_; }
  i64 count() const { return count_; }
  i64 levels() const { return levels_; }
  i64 words() const { return (2 + 3 * levels_) * (count_ + 1); }
  const i64* samples() const { return line(1); }
  const i64* starts(i64 level) const { return line(2 + 3 * level); }
  const i64* sources(i64 level) const { return line(3 + 3 * level); }
  i64 total(i64 level) const { return level < 0 ? count_ : starts(level)[count_]; }
  i64 rows(i64 level, i64 i) const { return starts(level)[i + 1] - starts(level)[i]; }
  i64 longest(i64 level) const;
  void write(i64* out) const;  // all its words

 private:
  i64* line(i64 i) const { return words_.get() + i * (count_ + 1); }

  i64 real_, count_, levels_;
  std::unique_ptr<i64[]> words_;
};

enum class Kind { kCopy, kBatch, kPtr, kStack, kCounts, kMask, kScatter };
enum class Number {
  kUint8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat32,
  kFloat64,
  // These are converted, but never shifted.
  kUint16,
  kUint32,
  kFloat16,
  kBfloat16,
};

// Calls `f` with a zero of the type that `number` names, if that can be shifted.
template <class F>
void dispatch(Number number, F&& f) {
  switch (number) {
    case Number::kUint8:
      return f(std::uint8_t{});
    case Number::kInt8:
      return f(std::int8_t{});
    case Number::kInt16:
      return f(std::int16_t{});
    case Number::kInt32:
      return f(std::int32_t{});
    case Number::kInt64:
      return f(i64{});
    case Number::kFloat32:
      return f(float{});
    case Number::kFloat64:
      return f(double{});
    default:
      return;
  }
}

constexpr i64 kLine = 64;  // bytes of a cache line

struct Span {
  const char* data;
  i64 bytes;
};

// The samples that one thread moves. The `last` part also does all that belongs to no sample.
struct Part {
  i64 begin, end;
  bool last;
};

struct Augment;
struct Column;
struct Draws;
// Moves some rows, and meanwhile prefetches `later`.
using Move = void (*)(const Column& column, const char* source, char* out, i64 rows, Span later);
// Converts a part's rows of one outer piece, and adds `shifts[i]`, if given, to sample `i`'s.
using Widen = void (*)(const Plan& plan, Part part, const Column& column, const i64* shifts,
                       const char* source, char* out);

// See Padding in kernels/table.py.
struct SequencePadding {
  i64 bits;  // eight bytes of it
  bool left;
  i64 multiple;
};

// See Spread in kernels/table.py: `skip`, `stop` and `step`.
using Spread = std::array<i64, 3>;

constexpr i64 round_up(i64 size, i64 multiple) {
  return multiple > 1 ? (size + multiple - 1) / multiple * multiple : size;
}

// See Column in kernels/table.py. `number` is the type of the output, if it is shifted.
struct Column {
  Kind kind;
  i64 level, outer, row_bytes, stride_bytes, out_row_bytes;
  Number number;
  i64 width;  // numbers in a row of the output
  std::vector<i64> shifts;
  std::vector<Spread> spread;   // one for each shift, or none
  i64 capacity;                 // or -1
  Move convert;                 // or null
  std::vector<double> moments;  // the bytes of the means and then the deviations, or none
  std::vector<char> filler;     // as large as the output, or none
  std::shared_ptr<const Augment> augment;  // or null
  SequencePadding padding;
  i64 side;  // or -1
  bool closed, repeats;
  Widen widen;  // or null; it is faster than `convert`

  // What each sample is padded to, if the column is stacked or square; or else 1.
  i64 length(const Plan& plan) const {
    if (side < 0 && kind != Kind::kStack) return 1;
    if (capacity >= 0) return capacity;
    return round_up(plan.longest(side < 0 ? level : side), padding.multiple);
  }
};

// Null where `to` is no type to convert `from` to.
Move converter(Number from, Number to);

// The same for a column of one-hot rows. See Compact in kernels/table.py.
Move one_hot_mover(Number from, Number to);

// Null where `to` is not wider, or these types have no such loop.
Widen widener(Number from, Number to);

// Whether `to` holds all of `count` values; or with `one_hot`, their rows of so many. It writes
// them to `out`, unless that is null.
bool narrow(Number from, Number to, i64 one_hot, const void* values, i64 count, void* out);

// A column, and where it is read and written for one batch.
struct Task {
  const Column* column;
  const char* source;
  char* out;
  const Draws* draws;
};

void collate(const Plan& plan, Part part, const Task& task);

// Overwrites the padding of a column that `repeats`, once all parts are done.
void repeat(const Plan& plan, const Task& task);

// The bytes that the first `samples` of the batch come to.
i64 bytes_before(const Plan& plan, const std::vector<Task>& tasks, i64 samples);

// A smaller batch is never worth a second thread.
constexpr i64 kParallelBytes = 1 << 18;

// Calls `work(part, parts)` for each part of a job that takes as long as moving `bytes`, on up to
// `threads` threads, this one among them. There are no more parts than threads. It must not throw.
void in_parallel(i64 bytes, i64 threads, const std::function<void(i64, i64)>& work);

// Does all tasks, which come to `bytes`, in parallel.
void collate_all(const Plan& plan, const std::vector<Task>& tasks, i64 bytes, i64 threads);

// From now on, `collate_all` throws if it reads past the end of a mapped file.
void catch_bus_errors();

// Writes each sample's least and greatest value in the integers [outer, offsets[count], width].
// A sample with no values gets the greatest and the least int64.
void extremes(Number number, const void* data, i64 outer, i64 width, const i64* offsets, i64 count,
              i64* lows, i64* highs);

// A checksum of each of `count` ranges of memory, to notice edits by. It is not cryptographic.
void digests(const i64* addresses, const i64* sizes, i64 count, i64* out);

}  // namespace fastbatch
