// What a CPU kernel is made of. It is a plain function of tensors, integers and floats, and KERNEL(name) exports it.
// It shares its work with `parallel`. A result must never depend on how the tasks fell to the threads.
#pragma once
#include "cpu/pool.h"

// A view of a torch tensor, whose last stride is 1. None arrives as one that is false.
template <class T, int RANK = 1> struct Tensor {
  T* data;
  i64 shape[RANK], strides[RANK];

  explicit operator bool() const { return data; }

  INLINE decltype(auto) operator[](i64 i) const {
    if constexpr (RANK == 1) return data[i];
    else if constexpr (RANK == 2) return data + i * strides[0];
    else {
      Tensor<T, RANK - 1> part = {data + i * strides[0]};
      UNROLL for (int axis = 1; axis < RANK; axis++)
        part.shape[axis - 1] = shape[axis], part.strides[axis - 1] = strides[axis];
      return part;
    }
  }
};

static thread_local Pool* pool;  // of the thread that called the kernel

// Calls body(first, stop) for runs of tasks that together are all of them.
template <class Body> void parallel_runs(i64 n_tasks, const Body& body) {
  const auto job = [](const void* body, int first, int stop) { (*static_cast<const Body*>(body))(first, stop); };
  if (n_tasks) pool->run(n_tasks, job, &body);
}

template <class Body> void parallel(i64 n_tasks, const Body& body) {
  parallel_runs(n_tasks, [&](int first, int stop) {
    for (int task = first; task < stop; task++) body(task);
  });
}

// For tasks that do little to each of their values. Sharing a few thousand would take longer than doing them.
template <class Body> void parallel(i64 n_tasks, i64 n_values_each, const Body& body) {
  if (n_tasks * n_values_each > 1 << 14) parallel(n_tasks, body);
  else for (int task = 0; task < n_tasks; task++) body(task);
}

// ---- How arguments arrive: see kernel.py ----

template <class T> struct Parameter {
  static constexpr char KIND = 'q', RANK = '0';
  static T take(const i64*& cell) { return T(*cell++); }
};

template <> struct Parameter<float> {
  static constexpr char KIND = 'd', RANK = '0';
  static float take(const i64*& cell) { return load<double>(cell++); }
};

template <class T, int N> struct Parameter<Tensor<T, N>> {
  static constexpr char KIND = '0' + sizeof(T), RANK = '0' + N;
  static Tensor<T, N> take(const i64*& cell) { return cell += 1 + 2 * N, load<Tensor<T, N>>(cell - 1 - 2 * N); }
};

template <class Function> struct Entry;

template <class... P> struct Entry<void(P...)> {
  struct Signature {
    char letters[sizeof...(P) + 1][2] = {{Parameter<P>::KIND, Parameter<P>::RANK}...};
  };

  Entry(void (*kernel)(P...), P... arguments) { kernel(arguments...); }
  static void run(void (*kernel)(P...), const i64* cell) { Entry{kernel, Parameter<P>::take(cell)...}; }  // in order
};

#define KERNEL(name)                                              \
  EXPORT const Entry<decltype(name)>::Signature signature_##name{}; \
  EXPORT void run_##name(Pool* threads, const i64* cells) { pool = threads, Entry<decltype(name)>::run(name, cells); }
