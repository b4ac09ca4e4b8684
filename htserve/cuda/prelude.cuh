// The primitives that kernels share, and the only place for inline PTX: the emulator in the tests replaces this header
// with tests/emulator/include/cuda/prelude.cuh, so a primitive is added to both. Everything here runs on sm_75,
// and no other source asks which architecture it is compiled for.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define INF __int_as_float(0x7f800000)
constexpr float HALF_MAX = 65504;

// ---- Programmatic dependent launch (PDL) ----
// From sm_90 on, a kernel may start while several before it still run. So every kernel calls wait_for_previous_kernel()
// before it writes anything. Until then it may read only weights, the batch's spans, what earlier passes left, and the
// output of a kernel that it knows has ended. Never read a previous kernel's output through __ldg or a
// `const __restrict__` pointer: the compiler may move such a load across the wait.

DEV void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEV void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Bits ----

DEV u32 and_or(u32 a, u32 mask, u32 c) {  // (a & mask) | c
  u32 r;
  asm("lop3.b32 %0,%1,%2,%3,0xea;" : "=r"(r) : "r"(a), "r"(mask), "r"(c));
  return r;
}

// Byte i of the result is byte n of (b, a), where n is the low three bits of the selector's nibble i.
DEV u32 prmt(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

// The same, but a nibble with its top bit set gives the sign of that byte: 0x00 or 0xff.
DEV u32 prmt_signs(u32 a, u32 b, u32 selector) {
  u32 r;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(selector));
  return r;
}

// ---- Half precision: a u16 holds one value and a u32 two, the first in its low bits ----

DEV u32 hsub(u32 a, u32 b) {
  u32 r;
  asm("sub.rn.f16x2 %0,%1,%2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

DEV u32 hmul(u32 a, u32 b) {
  u32 r;
  asm("mul.rn.f16x2 %0,%1,%2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

DEV u32 hfma(u32 a, u32 b, u32 c) {
  u32 r;
  asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}

DEV u32 both(u32 a, int high) {  // one half of a, in both halves
  u32 r;
  if (high) asm("{.reg .b16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{h,h};}" : "=r"(r) : "r"(a));
  else asm("{.reg .b16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{l,l};}" : "=r"(r) : "r"(a));
  return r;
}

DEV u16 to_half(float value) {  // saturates at +-HALF_MAX, and keeps a NaN
  u16 r;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.satfinite.f16.f32 %0,%1;" : "=h"(r) : "f"(value));
#else
  asm("cvt.rn.f16.f32 %0,%1;" : "=h"(r) : "f"(fabsf(value) > HALF_MAX ? copysignf(HALF_MAX, value) : value));
#endif
  return r;
}

DEV float to_float(u16 half) {
  float r;
  asm("cvt.f32.f16 %0,%1;" : "=f"(r) : "h"(half));
  return r;
}

DEV u32 pack(float low, float high) {  // as to_half() does
  u32 r;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.satfinite.f16x2.f32 %0,%1,%2;" : "=r"(r) : "f"(high), "f"(low));
#else
  asm("mov.b32 %0,{%1,%2};" : "=r"(r) : "h"(to_half(low)), "h"(to_half(high)));
#endif
  return r;
}

DEV float2 unpack(u32 pair) {
  float2 r;
  asm("{.reg .b16 l,h; mov.b32 {l,h},%2; cvt.f32.f16 %0,l; cvt.f32.f16 %1,h;}" : "=f"(r.x), "=f"(r.y) : "r"(pair));
  return r;
}

// A __syncthreads() that a block's warps may reach by different paths.
DEV void sync_from_any_path() { asm volatile("barrier.sync 0;" ::: "memory"); }

// ---- Warps: all 32 lanes take part in each of these ----

template <class T> DEV T shfl(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> DEV T shfl_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

template <class T> DEV T warp_sum(T value) {
  UNROLL for (int mask = 16; mask; mask /= 2) value += shfl_xor(value, mask);
  return value;
}

template <class T> DEV T warp_max(T value) {
  UNROLL for (int mask = 16; mask; mask /= 2) value = max(value, shfl_xor(value, mask));
  return value;
}

// Integers take one instruction from sm_80 on.
DEV u32 warp_max_u32(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  return warp_max(value);
#endif
}

DEV u32 warp_min_u32(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  return ~warp_max(~value);
#endif
}

// C[16, 8] += A[16, 16] B[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds these pairs:
//   a0 A[g, 2t..]   a1 A[g + 8, 2t..]   a2 A[g, 2t + 8..]   a3 A[g + 8, 2t + 8..]
//   b0 B[2t.., g]   b1 B[2t + 8.., g]   c[0..1] C[g, 2t..]  c[2..3] C[g + 8, 2t..]
DEV void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else  // the m16n8k8 shape takes the same fragments, eight columns of A at a time
  UNROLL for (int half = 0; half < 2; half++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(half ? a2 : a0), "r"(half ? a3 : a1), "r"(half ? b1 : b0));
#endif
}

// C[16, 8] += A[16, 32] B[32, 8] in int8. C is as in mma(), and a lane holds these runs of four:
//   a.x A[g, 4t..]   a.y A[g + 8, 4t..]   a.z A[g, 4t + 16..]   a.w A[g + 8, 4t + 16..]
//   b.x B[4t.., g]   b.y B[4t + 16.., g]
DEV void mma_int8(int (&c)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else  // the m8n8k16 shape takes a quarter of A at a time
  const u32 quarters[4] = {a.x, a.y, a.z, a.w};
  UNROLL for (int i = 0; i < 4; i++)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1},{%2},{%3},{%0,%1};"
        : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
        : "r"(quarters[i]), "r"(i / 2 ? b.y : b.x));
#endif
}

// Loads four 8 x 8 fp16 matrices. Lane 8i + j points at row j of matrix i, and r[i] becomes that matrix's [g, 2t..].
DEV void ldmatrix4(u32 (&r)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"((u32)__cvta_generic_to_shared(shared))
               : "memory");
}

// The same, but r[i] becomes the matrix's [2t.., g].
DEV void ldmatrix4_transposed(u32 (&r)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"((u32)__cvta_generic_to_shared(shared))
               : "memory");
}

// ---- Memory ----

template <class T> DEV T* dynamic_shared() {
  extern __shared__ __align__(128) u8 dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// For data that is read once: it bypasses L1 and leaves that to the activations.
// Not ld.global.nc, which ptxas sinks below griddepcontrol.wait, defeating the early start.
template <class T> DEV T load_streaming(const void* global);

template <> DEV uint4 load_streaming<uint4>(const void* global) {
  uint4 r;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3},[%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(global));
  return r;
}

template <> DEV uint2 load_streaming<uint2>(const void* global) {
  uint2 r;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1},[%2];" : "=r"(r.x), "=r"(r.y) : "l"(global));
  return r;
}

template <> DEV u32 load_streaming<u32>(const void* global) {
  u32 r;
  asm volatile("ld.global.L1::no_allocate.u32 %0,[%1];" : "=r"(r) : "l"(global));
  return r;
}

template <int BYTES> DEV u32 load_streaming_narrow(const void* global) {  // 1 or 2 bytes, extended with zeros
  u32 r;
  if (BYTES == 1) asm volatile("ld.global.L1::no_allocate.u8 %0,[%1];" : "=r"(r) : "l"(global));
  else asm volatile("ld.global.L1::no_allocate.u16 %0,[%1];" : "=r"(r) : "l"(global));
  return r;
}

// Junk unless `wanted`, which spares the instructions that would set another value.
DEV uint4 load_if(bool wanted, const uint4* global) {
  uint4 r;
  asm volatile("{.reg .pred p; setp.ne.u32 p,%5,0; @p ld.global.v4.u32 {%0,%1,%2,%3},[%4];}"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(global), "r"((u32)wanted));
  return r;
}

DEV void prefetch_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
DEV void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// A warp asks for whole 16-byte words: in one bulk request from sm_90 on, and before that with a lane for each line.
DEV void warp_prefetch_l2(const u8* global, int n_bytes) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(global), "r"(n_bytes));
#else
  UNROLL for (int at = 0; at < n_bytes; at += 32 * 128)
    if (at + 128 * lane < n_bytes) prefetch_l2(global + at + 128 * lane);
#endif
}

// Starts a copy of 16 aligned bytes. Unless `valid`, it writes zeros and reads nothing.
// sm_75 has no cp.async, so there the copy goes through registers, and leaves nothing to commit or wait for.
DEV void copy_async16(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"((u32)__cvta_generic_to_shared(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(shared) = valid ? __ldcg(static_cast<const uint4*>(global)) : uint4{};
#endif
}

DEV void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most N of this thread's committed groups are pending. Other threads' copies need a barrier as well.
template <int N> DEV void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
#endif
}

// ---- Host memory that other processes use at the same time: each 8-byte word arrives whole ----

DEV ulonglong2 load_from_host(const ulonglong2* host) {
  ulonglong2 r;
  asm volatile("ld.volatile.global.v2.u64 {%0,%1},[%2];" : "=l"(r.x), "=l"(r.y) : "l"(host) : "memory");
  return r;
}

DEV void store_to_host(ulonglong2* host, ulonglong2 words) {
  asm volatile("st.volatile.global.v2.u64 [%0],{%1,%2};" ::"l"(host), "l"(words.x), "l"(words.y) : "memory");
}

DEV u64 nanoseconds() {
  u64 r;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(r));
  return r;
}
