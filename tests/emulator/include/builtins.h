// What NVRTC knows without any header, for g++, as far as the kernels use it. No system header is included, as NVRTC
// would not find it either.
#pragma once

#include "scheduler.h"

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;
using size_t = decltype(sizeof 0);

#define __global__ inline  // so that only the kernel asked for is compiled
#define __device__
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __maxnreg__(n)
#define __align__(n) __attribute__((aligned(n)))

// ---- Vectors ----

#define VECTOR2(name, T)                          \
  struct alignas(2 * sizeof(T)) name { T x, y; }; \
  inline name make_##name(T x, T y) { return {x, y}; }
#define VECTOR4(name, T)                     \
  struct alignas(16) name { T x, y, z, w; }; \
  inline name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR2(int2, int) VECTOR2(uint2, unsigned) VECTOR2(ulonglong2, unsigned long long) VECTOR2(float2, float)
VECTOR4(uint4, unsigned) VECTOR4(float4, float)
#undef VECTOR2
#undef VECTOR4

// ---- Arithmetic ----

#define UNARY(name) inline float name(float x) { return __builtin_##name(x); }
UNARY(expf) UNARY(exp2f) UNARY(logf) UNARY(log2f) UNARY(log1pf) UNARY(fabsf) UNARY(rintf)
#undef UNARY

inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
inline float fminf(float x, float y) { return __builtin_fminf(x, y); }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline void sincosf(float x, float* s, float* c) { *s = __builtin_sinf(x), *c = __builtin_cosf(x); }
inline float __expf(float x) { return expf(x); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdividef(float x, float y) { return x / y; }

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

// ---- Bits ----

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, int n) { return ((size_t)high << 32 | low) >> n % 32; }

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int at = 0; at < 32; at += 8) sum += (a >> at & 255) * (b >> at & 255);
  return sum;
}

inline unsigned __dp2a_lo(unsigned a, unsigned b, unsigned sum) {
  return sum + (a & 65535) * (b & 255) + (a >> 16) * (b >> 8 & 255);
}

// ---- Memory. Fibers switch only at barriers, so any update is atomic. ----

template <class T> T __ldcg(const T* p) { return *p; }
inline void __threadfence() {}

template <class T> T atomicAdd(T* p, decltype(T()) value) {
  const T old = *p;
  *p = old + value;
  return old;
}

// ---- Barriers and warp operations ----

namespace emulator {

inline int lane() { return threadIdx.x % 32; }

// Runs `operation(lanes)` once for the warp, where lanes[i] points at lane i's operands, and returns this lane's.
template <class Operands, class Operation> Operands with_warp(unsigned mask, Operands mine, Operation) {
  join_warp(mask, [](void* const* lanes) { Operation()((Operands* const*)lanes); }, &mine);
  return mine;
}

template <class T> T shuffle(unsigned mask, T value, int source) {
  struct Operands { T value; int source; T result; };
  return with_warp(mask, Operands{value, source}, [](Operands* const* lanes) {
    for (int i = 0; i < 32; i++) {
      if (!lanes[i]) continue;
      if (Operands* from = lanes[lanes[i]->source]) lanes[i]->result = from->value;
      else __builtin_memset(&lanes[i]->result, 0xff, sizeof(T));  // undefined on a GPU
    }
  }).result;
}

// Folds every lane's value into each lane's result with `step(result, value, lane)`.
template <class T, class Step> T fold(unsigned mask, T value, T start, Step) {
  struct Operands { T value, result; };
  return with_warp(mask, Operands{value, start}, [](Operands* const* lanes) {
    for (int i = 0; i < 32; i++)
      for (int j = 0; lanes[i] && j < 32; j++)
        if (lanes[j]) lanes[i]->result = Step()(lanes[i]->result, lanes[j]->value, j);
  }).result;
}

}  // namespace emulator

inline void __syncthreads() { emulator::join_block(); }
inline void __syncwarp() { emulator::join_warp(~0u, [](void* const*) {}, nullptr); }

template <class T> T __shfl_up_sync(unsigned mask, T value, int by) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane >= by ? lane - by : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return emulator::fold(mask, unsigned(vote), 0u, [](unsigned votes, unsigned v, int j) { return votes | v << j; });
}
