// A large batch on several threads. They live for one batch, so a fork never inherits a pool.
#include <system_error>
#include <thread>

#include "kernels.h"

namespace fastbatch {

i64 bytes_before(const Plan& plan, const std::vector<Task>& tasks, i64 samples) {
  i64 bytes = 0;
  for (const Task& task : tasks) {
    const Column& column = *task.column;
    if (column.kind == Kind::kPtr || column.kind == Kind::kCounts) continue;
    const i64 rows = column.level < 0 ? samples : plan.starts(column.level)[samples];
    bytes += rows * column.outer * column.out_row_bytes;
  }
  return bytes;
}

void collate_all(const Plan& plan, const std::vector<Task>& tasks, i64 threads) {
  const auto work = [&](Part part) {
    for (const Task& task : tasks) collate(plan, part, *task.column, task.source, task.out);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  i64 begin = 0;
  for (i64 k = 1; k < threads; ++k) {
    const i64 wanted = bytes_before(plan, tasks, plan.real()) / threads * k;
    i64 end = begin;  // the last bound with no more than `wanted` bytes before it
    for (i64 span = plan.real() - begin + 1; span > 1; span -= span / 2) {
      if (bytes_before(plan, tasks, end + span / 2) <= wanted) end += span / 2;
    }
    try {
      if (end > begin) helpers.emplace_back(work, Part{begin, end, false});
    } catch (const std::system_error&) {
      break;  // the system has no more threads, so this one does the rest
    }
    begin = end;
  }
  work({begin, plan.real(), true});
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace fastbatch
