#include "cpu/pool.h"

extern "C" void* aligned_alloc(u64 alignment, u64 n_bytes);

EXPORT Pool* new_pool(int n_threads) {
  const u64 n_bytes = sizeof(Pool) + n_threads * sizeof(Pool::claimed[0]);
  Pool* pool = static_cast<Pool*>(__builtin_memset(aligned_alloc(alignof(Pool), n_bytes), 0, n_bytes));
  pool->n_threads = n_threads;
  return pool;
}

EXPORT void work(Pool* pool, int thread) { pool->work(thread); }

struct Call {
  void (*kernel)(Pool*, const i64*);
  const i64* cells;
};

EXPORT void replay(Pool* pool, const Call* calls, int n_calls) {
  for (int i = 0; i < n_calls; i++) calls[i].kernel(pool, calls[i].cells);
}

struct Job {
  Pool* pool;
  i64 n_calls;
  Call calls[];
};

EXPORT void run_job(const Job* job) { replay(job->pool, job->calls, job->n_calls); }
