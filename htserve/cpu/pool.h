// The threads that share a kernel's tasks.
//
// Tasks are numbered on from one job to the next, and a thread claims a run of them by advancing `next`. Runs shrink
// as the job nears its end (guided self-scheduling). The caller takes tasks too, and waits only for those that were
// claimed, so a thread that has lost its core to another program holds up little.
#pragma once
#include "cpu/simd.h"

extern "C" long syscall(long number, ...);
extern "C" int sched_yield();

template <class T> struct alignas(64) Atomic {  // on a cache line of its own
  T value;

  T get() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
  void set(T to) { __atomic_store_n(&value, to, __ATOMIC_SEQ_CST); }
  void add(T n) { __atomic_fetch_add(&value, n, __ATOMIC_SEQ_CST); }
  bool replace(T from, T to) {
    return __atomic_compare_exchange_n(&value, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  }
};

struct Pool {
  using Job = void (*)(const void* context, int first, int stop);

  Atomic<i64> next, stop, n_done;
  Atomic<int> n_asleep, alarm, is_taken;
  int n_threads;
  Job job;  // these three stand for as long as a task is unfinished
  const void* context;
  i64 first;

  void run(int n_tasks, Job new_job, const void* new_context) {
    if (n_tasks == 1 || n_threads == 1 || !is_taken.replace(0, 1)) return new_job(new_context, 0, n_tasks);
    job = new_job, context = new_context, first = stop.get();
    stop.set(first + n_tasks);
    if (n_asleep.get()) alarm.add(1), futex(FUTEX_WAKE, n_tasks - 1);
    while (take_tasks()) {}
    for (int n_spins = 0; n_done.get() < first + n_tasks; n_spins++) relax(n_spins);
    is_taken.set(0);
  }

  // Between the kernels of a pass it stays awake, since waking takes longer than most of them do.
  [[noreturn]] void work() {
    for (int n_spins = 0;; n_spins++)
      if (take_tasks()) n_spins = 0;
      else if (n_spins < SPINS_BEFORE_SLEEP) relax(n_spins);
      else sleep(), n_spins = 0;
  }

 private:
  static constexpr int SPINS_BEFORE_SLEEP = 1 << 14;  // about half a millisecond
  static constexpr int SPINS_BEFORE_YIELD = 1 << 9;
  static constexpr int FUTEX_WAIT = 128, FUTEX_WAKE = 129;  // within one process

  bool take_tasks() {
    const i64 start = next.get(), n_left = stop.get() - start, n = ceil_div(n_left, 2 * n_threads);
    if (n_left <= 0) return false;
    if (next.replace(start, start + n)) job(context, start - first, start + n - first), n_done.add(n);
    return true;
  }

  static void relax(int n_spins) {
    if (n_spins % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1) sched_yield();
    else pause();
  }

  void sleep() {
    const int seen = alarm.get();
    n_asleep.add(1);
    if (next.get() >= stop.get()) futex(FUTEX_WAIT, seen);
    n_asleep.add(-1);
  }

  void futex(int operation, int value) {
#ifdef __aarch64__
    constexpr long SYS_FUTEX = 98;
#else
    constexpr long SYS_FUTEX = 202;
#endif
    syscall(SYS_FUTEX, &alarm.value, operation, value, nullptr);
  }
};
