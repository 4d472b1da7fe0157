// A large batch on several threads: torch's own where that is safe, and else new ones.
#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "kernels.h"

#if defined(__linux__)
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdio>
#include <cstring>
#endif

namespace fastbatch {
namespace {

// What a thread must move to pay for its waking, or for its start.
constexpr i64 kPoolBytes = kParallelBytes / 2, kThreadBytes = 1 << 21;
// The whole pool wakes, however few get work, so a larger pool asks for a larger batch.
constexpr i64 kWakeBytes = 1 << 15;

// GOMP_parallel, which every OpenMP runtime has: work, its argument, threads, flags.
using Pool = void (*)(void (*)(void*), void*, unsigned, unsigned);

#if defined(__linux__)
// Whether this process was forked and has not run `exec` since, or that cannot be told.
bool is_fork() {
  char stat[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "re")) {
    stat[std::fread(stat, 1, sizeof(stat) - 1, file)] = 0;
    std::fclose(file);
  }
  const char* fields = std::strrchr(stat, ')');  // past the program's name
  constexpr unsigned kForkNoExec = 0x40;
  unsigned flags = kForkNoExec;
  if (fields) std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkNoExec;
}

int (*pause_pool)(int) = nullptr;  // omp_pause_resource_all
thread_local bool used_pool = false;

// A child would wait for ever for the pool's threads, in torch's operators too. So a thread that we
// may have given a pool ends it before a fork; the runtime starts another when one is needed.
void before_fork() {
  constexpr int kSoft = 1;
  if (std::exchange(used_pool, false)) pause_pool(kSoft);
}

bool forked = is_fork() || pthread_atfork(before_fork, nullptr, [] { forked = true; }) != 0;

// The runtime that torch has loaded. Its threads spin between torch's operators, so ours would
// fight them for the cores. A forked child leaves it alone: torch may have started it in the
// parent.
Pool torchs_pool() {
  if (forked) return nullptr;
  static const Pool pool = [] {
    pause_pool = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
    return pause_pool ? reinterpret_cast<Pool>(dlsym(RTLD_DEFAULT, "GOMP_parallel")) : nullptr;
  }();
  used_pool = pool != nullptr;
  return pool;
}

// Where a thread goes on if it reads a mapped file past its end.
thread_local sigjmp_buf* volatile escape = nullptr;
std::atomic<bool> catches{false};
struct sigaction usual_action;

void on_bus_error(int number, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && escape) siglongjmp(*escape, 1);
  sigaction(number, &usual_action, nullptr);  // which gets it when the instruction is tried again
  if (!is_fault) raise(number);
}

template <class Work>
bool completes(Work work) {
  if (!catches) return work(), true;
  struct Reset {
    ~Reset() { escape = nullptr; }
  } reset;
  sigjmp_buf here;
  if (sigsetjmp(here, 0)) return false;
  escape = &here;
  return work(), true;
}
#else
Pool torchs_pool() { return nullptr; }

template <class Work>
bool completes(Work work) {
  return work(), true;
}
#endif

// Each part goes to the next thread that is free.
struct Job {
  const std::function<void(i64, i64)>& each;
  i64 parts;
  std::atomic<i64> taken{0};

  void work() {
    for (i64 k; (k = taken++) < parts;) each(k, parts);
  }
};

// A batch in parts of equal bytes.
struct Batch {
  const Plan& plan;
  const std::vector<Task>& tasks;
  i64 bytes;
  std::atomic<bool> failed{false};

  // The first sample of part `k`.
  i64 bound(i64 k, i64 parts) const {
    if (k == 0 || k == parts) return k ? plan.real() : 0;
    i64 found = 0;
    for (i64 span = plan.real() + 1; span > 1; span -= span / 2) {
      if (bytes_before(plan, tasks, found + span / 2) <= bytes / parts * k) found += span / 2;
    }
    return found;
  }

  void operator()(i64 k, i64 parts) {
    const Part part{bound(k, parts), bound(k + 1, parts), k + 1 == parts};
    const auto all = [&] {
      for (const Task& task : tasks) collate(plan, part, task);
    };
    if (!completes(all)) failed = true;
  }
};

}  // namespace

void catch_bus_errors() {
#if defined(__linux__)
  if (catches.exchange(true)) return;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // so that a jump leaves the signal unblocked
  sigaction(SIGBUS, &action, &usual_action);
#endif
}

i64 bytes_before(const Plan& plan, const std::vector<Task>& tasks, i64 samples) {
  i64 bytes = 0;
  for (const Task& task : tasks) {
    const Column& column = *task.column;
    if (column.kind == Kind::kPtr || column.kind == Kind::kCounts) continue;
    const bool dense =
        column.level < 0 || column.kind == Kind::kScatter || column.kind == Kind::kStack;
    const i64 length = column.length(plan), each = column.side < 0 ? length : length * length;
    const i64 rows = dense ? samples * each : plan.starts(column.level)[samples];
    bytes += rows * column.outer * column.out_row_bytes;
  }
  return bytes;
}

void in_parallel(i64 bytes, i64 threads, const std::function<void(i64, i64)>& work) {
  const Pool pool = threads > 1 && bytes >= threads * kWakeBytes ? torchs_pool() : nullptr;
  const i64 parts = std::clamp<i64>(bytes / (pool ? kPoolBytes : kThreadBytes), 1, threads);
  if (parts == 1) return work(0, 1);
  Job job{work, parts};
  if (pool) {
    // All of them, as torch does: asked for fewer, the runtime would end the others.
    return pool([](void* job) { static_cast<Job*>(job)->work(); }, &job, unsigned(threads), 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(parts - 1);
  try {
    while (i64(helpers.size()) < parts - 1) helpers.emplace_back(&Job::work, &job);
  } catch (const std::system_error&) {
    // The system has no more threads, so those that exist do the rest.
  }
  job.work();
  for (std::thread& helper : helpers) helper.join();
}

void collate_all(const Plan& plan, const std::vector<Task>& tasks, i64 bytes, i64 threads) {
  Batch batch{plan, tasks, bytes};
  in_parallel(bytes, threads, std::ref(batch));
  if (!batch.failed) return;
  throw std::runtime_error(
      "A mapped file was cut short, or failed, while a batch was read from it. Open it again.");
}

}  // namespace fastbatch
