// The threads that share a kernel's tasks.
//
// Work stealing. Each thread has an equal share of a job's tasks, and claims half of what is left of it at a time, so
// it reads memory in order and seldom contends for a counter. Then it takes from the others' shares. The caller takes
// tasks too, and waits only for those that were claimed, so a thread that has lost its core holds up little.
//
// Tasks are numbered on from one job to the next. So no counter is reset, and a late thread finds nothing to claim.
#pragma once
#include "cpu/simd.h"

extern "C" long syscall(long number, ...);
extern "C" int sched_yield();

template <class T> struct Atomic {
  T value;

  T get() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
  void set(T to) { __atomic_store_n(&value, to, __ATOMIC_SEQ_CST); }
  void add(T n) { __atomic_fetch_add(&value, n, __ATOMIC_SEQ_CST); }
  bool replace(T from, T to) {
    return __atomic_compare_exchange_n(&value, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  }
};

template <class T> struct alignas(128) Padded : Atomic<T> {};  // to the pair of cache lines that is fetched together

struct Pool {
  using Job = void (*)(const void* context, int first, int stop);

  int n_threads;
  Job job;  // it and its context stand for as long as a task is unfinished
  const void* context;
  Atomic<i64> first, stop;
  Padded<i64> n_done;
  Padded<int> n_asleep, alarm, is_taken;
  Padded<i64> claimed[];  // of each share: the task after the last that was claimed

  void run(int n_tasks, Job new_job, const void* new_context) {
    if (n_tasks == 1 || n_threads == 1 || !is_taken.replace(0, 1)) return new_job(new_context, 0, n_tasks);
    const i64 start = stop.get(), end = start + n_tasks;
    job = new_job, context = new_context, first.set(start), stop.set(end);
    if (n_asleep.get()) alarm.add(1), futex(FUTEX_WAKE, n_threads);
    take_part(0, start, end);
    for (int n_spins = 0; n_done.get() < end; n_spins++) relax(n_spins);
    is_taken.set(0);
  }

  // Between the kernels of a pass it stays awake, since waking takes longer than most of them do.
  [[noreturn]] void work(int thread) {
    for (i64 seen = 0, n_spins = 0;; n_spins++)
      if (const i64 end = stop.get(); end > seen) take_part(thread, first.get(), seen = end), n_spins = 0;
      else if (n_spins < SPINS_BEFORE_SLEEP) relax(n_spins);
      else sleep(seen), n_spins = 0;
  }

 private:
  static constexpr int SPINS_BEFORE_SLEEP = 1 << 14;  // about half a millisecond
  static constexpr int SPINS_BEFORE_YIELD = 1 << 9;
  static constexpr int FUTEX_WAIT = 128, FUTEX_WAKE = 129;  // within one process

  void take_part(int thread, i64 start, i64 end) {
    const auto edge = [&](int share) { return start + ceil_div((end - start) * share, n_threads); };
    for (int i = 0; i < n_threads && start < end; i++) {
      const int share = (thread + i) % n_threads;
      if (const i64 n = take_share(claimed[share], start, edge(share), edge(share + 1))) n_done.add(n);
    }
  }

  i64 take_share(Atomic<i64>& counter, i64 start, i64 from, i64 to) {
    for (i64 n_taken = 0;;) {
      const i64 seen = counter.get(), next = max(seen, from), n = ceil_div(to - next, 2);
      if (next >= to) return n_taken;
      if (counter.replace(seen, next + n)) job(context, next - start, next + n - start), n_taken += n;
    }
  }

  static void relax(int n_spins) {
    if (n_spins % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1) sched_yield();
    else pause();
  }

  void sleep(i64 seen) {
    const int n_rung = alarm.get();
    n_asleep.add(1);
    if (stop.get() == seen) futex(FUTEX_WAIT, n_rung);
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
