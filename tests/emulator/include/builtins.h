// What NVRTC knows without any header, for g++. No system header is included, as NVRTC would not find it either.
#pragma once

#include "scheduler.h"

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;
using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

#define __CUDA_ARCH__ 800
#define __global__ inline  // so that only the kernel asked for is compiled
#define __device__
#define __host__
#define __constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(n)
#define __align__(n) __attribute__((aligned(n)))

// ---- Vectors ----

#define VECTORS(name, T)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
VECTORS(float, float) VECTORS(double, double)
#undef VECTORS

// ---- Arithmetic ----

#define UNARY(name)                                             \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                         \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh)
UNARY(erf) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round) UNARY(trunc) UNARY(nearbyint)
BINARY(fmax) BINARY(fmin) BINARY(pow) BINARY(fmod) BINARY(copysign)
#undef UNARY
#undef BINARY

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline void sincosf(float x, float* s, float* c) { *s = sinf(x), *c = cosf(x); }
inline void __sincosf(float x, float* s, float* c) { sincosf(x, s, c); }
inline void sincos(double x, double* s, double* c) { *s = sin(x), *c = cos(x); }
inline void sincospif(float x, float* s, float* c) { *s = sin(x * 3.141592653589793), *c = cos(x * 3.141592653589793); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline int abs(int x) { return x < 0 ? -x : x; }

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

inline int __float2int_rn(float x) { return x != x ? 0 : (int)fmin(fmax(rintf(x), -2147483648.0), 2147483647.0); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// ---- Bits ----

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return ((size_t)high << 32 | low) >> n % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return ((size_t)high << 32 | low) << n % 32 >> 32; }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const size_t bytes = (size_t)b << 32 | a;
  auto pick = [&](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// ---- Memory. Fibers switch only at barriers, so any update is atomic. ----

template <class T> T __ldg(const T* p) { return *p; }
template <class T> T __ldcg(const T* p) { return *p; }
template <class T> void __stcg(T* p, T value) { *p = value; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __nanosleep(unsigned) { emulator::let_others_run(); }
[[noreturn]] inline void __trap() { emulator::fail("a trap"); }
extern "C" __attribute__((visibility("default"))) int printf(const char*, ...);

#define ATOMIC(name, result)                                 \
  template <class T> T atomic##name(T* p, decltype(T()) value) { \
    const T old = *p;                                        \
    *p = result;                                             \
    return old;                                              \
  }
ATOMIC(Add, old + value) ATOMIC(Sub, old - value) ATOMIC(Exch, value) ATOMIC(Min, min(old, value))
ATOMIC(Max, max(old, value)) ATOMIC(And, old & value) ATOMIC(Or, old | value) ATOMIC(Xor, old ^ value)
ATOMIC(Inc, old >= value ? 0 : old + 1)
#undef ATOMIC

template <class T> T atomicCAS(T* p, decltype(T()) expected, decltype(T()) value) {
  return atomicExch(p, *p == expected ? value : *p);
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

// Folds every lane's value into each lane's result with `step(result, own value, other value, other lane)`.
template <class T, class Step> T fold(unsigned mask, T value, T start, Step) {
  struct Operands { T value, result; };
  return with_warp(mask, Operands{value, start}, [](Operands* const* lanes) {
    for (int i = 0; i < 32; i++)
      for (int j = 0; lanes[i] && j < 32; j++)
        if (lanes[j]) lanes[i]->result = Step()(lanes[i]->result, lanes[i]->value, lanes[j]->value, j);
  }).result;
}

}  // namespace emulator

inline void __syncthreads() { emulator::join_block(false); }
inline int __syncthreads_count(int vote) { return emulator::join_block(vote); }
inline int __syncthreads_or(int vote) { return emulator::join_block(vote) > 0; }
inline int __syncthreads_and(int vote) { return emulator::join_block(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::join_warp(mask, [](void* const*) {}, nullptr); }

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) + (source & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = emulator::lane(), source = lane ^ (bits & 31);
  return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int by, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width >= by ? lane - by : lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int by, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width + by < width ? lane + by : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::fold(mask, unsigned(vote != 0), 0u, [](unsigned r, unsigned, unsigned v, int j) { return r | v << j; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::fold(mask, value, T(), [](T r, T own, T other, int j) { return r | T(own == other) << j; });
}
template <class T> T __reduce_add_sync(unsigned mask, T value) {
  return emulator::fold(mask, value, T(), [](T r, T, T other, int) { return r + other; });
}
template <class T> T __reduce_max_sync(unsigned mask, T value) {
  return emulator::fold(mask, value, value, [](T r, T, T other, int) { return max(r, other); });
}
template <class T> T __reduce_min_sync(unsigned mask, T value) {
  return emulator::fold(mask, value, value, [](T r, T, T other, int) { return min(r, other); });
}
