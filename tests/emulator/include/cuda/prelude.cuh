// The emulation of htserve/cuda/prelude.cuh, which says what each primitive means.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEV inline
#define UNROLL
#define NO_UNROLL
#define INF __builtin_inff()
constexpr float HALF_MAX = 65504;

DEV void let_next_kernel_start() {}
DEV void wait_for_previous_kernel() { emulator::waited_for_previous_kernel = true; }

DEV u32 and_or(u32 a, u32 mask, u32 c) { return (a & mask) | c; }

DEV u32 prmt(u32 a, u32 b, u32 selector) {
  const u64 bytes = (u64)b << 32 | a;
  auto pick = [&](int i) { return u32(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

DEV u32 prmt_signs(u32 a, u32 b, u32 selector) {
  u32 bytes = prmt(a, b, selector & 0x7777);
  for (int i = 0; i < 4; i++)
    if (selector >> 4 * i & 8) bytes = (bytes & ~(255u << 8 * i)) | (bytes >> 8 * i & 128 ? 255u << 8 * i : 0);
  return bytes;
}

// ---- Half precision ----

DEV float to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }

namespace emulator {

DEV u32 rounded(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
DEV u32 rounded(float low, float high) { return rounded(low) | rounded(high) << 16; }

// a * b + c with what fp32 cannot hold folded into the last bit, so that rounding it to fp16 is the only rounding.
DEV float fused(u16 a, u16 b, u16 c) {
  constexpr u64 DROPPED = (1 << 29) - 1;
  const u64 bits = __builtin_bit_cast(u64, double(to_float(a) * to_float(b)) + to_float(c));
  return __builtin_bit_cast(double, (bits | ((bits & DROPPED) + DROPPED)) & ~DROPPED);
}

DEV void require_aligned(const void* address, size_t n_bytes) {
  if ((size_t)address % n_bytes) fail("a misaligned access");
}

}  // namespace emulator

DEV u16 to_half(float value) { return emulator::rounded(value > 65504 ? 65504 : value < -65504 ? -65504 : value); }
DEV u32 pack(float low, float high) { return to_half(low) | (u32)to_half(high) << 16; }
DEV float2 unpack(u32 pair) { return {to_float(pair), to_float(pair >> 16)}; }
DEV u32 both(u32 a, int high) { return (high ? a >> 16 : a & 0xffff) * 0x10001; }

DEV u32 hsub(u32 a, u32 b) {
  return emulator::rounded(to_float(a) - to_float(b), to_float(a >> 16) - to_float(b >> 16));
}

DEV u32 hmul(u32 a, u32 b) {
  return emulator::rounded(to_float(a) * to_float(b), to_float(a >> 16) * to_float(b >> 16));
}

DEV u32 hfma(u32 a, u32 b, u32 c) {
  return emulator::rounded(emulator::fused(a, b, c), emulator::fused(a >> 16, b >> 16, c >> 16));
}

DEV void sync_from_any_path() { __syncthreads(); }

// ---- Warps ----

template <class T> DEV T shfl(T value, int lane) { return emulator::shuffle(~0u, value, lane & 31); }
template <class T> DEV T shfl_xor(T value, int mask) { return shfl(value, emulator::lane() ^ mask); }

namespace emulator {

template <class Operands> void require_whole_warp(Operands* const* lanes) {
  for (int lane = 0; lane < 32; lane++)
    if (!lanes[lane]) fail("an operation of a whole warp lacks a lane");
}

// Five rounds of shfl_xor, in one switch of fibers.
template <class T, class Combine> T butterfly(T value, Combine) {
  return with_warp(~0u, value, [](T* const* lanes) {
    require_whole_warp(lanes);
    for (int mask = 16; mask; mask /= 2)
      for (int lane = 0; lane < mask; lane++) *lanes[lane] = Combine()(*lanes[lane], *lanes[lane + mask]);
    for (int lane = 1; lane < 32; lane++) *lanes[lane] = *lanes[0];
  });
}

template <bool TRANSPOSED> void load_matrices(u32 (&r)[4], const void* shared) {
  require_aligned(shared, 16);
  struct Operands { const u16* row; u32* r; };
  with_warp(~0u, Operands{(const u16*)shared, r}, [](Operands* const* lanes) {
    require_whole_warp(lanes);
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < 4; i++) {
        auto at = [&](int g, int k) -> u32 { return TRANSPOSED ? lanes[8 * i + k]->row[g] : lanes[8 * i + g]->row[k]; };
        lanes[lane]->r[i] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
  });
}

struct Fragments { float* c; u32 a[4], b[2]; };

__attribute__((no_sanitize("undefined"))) inline void multiply(void* const* operands) {
  auto lanes = (Fragments* const*)operands;
  require_whole_warp(lanes);
  float a[16][16];
  float __attribute__((vector_size(32))) b[16];
  for (int lane = 0; lane < 32; lane++)
    for (int half = 0; half < 2; half++) {
      const int g = lane / 4, k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; i++) a[g + i % 2 * 8][k + i / 2 * 8] = to_float(lanes[lane]->a[i] >> 16 * half);
      for (int i = 0; i < 2; i++) b[k + 8 * i][g] = to_float(lanes[lane]->b[i] >> 16 * half);
    }
  for (int row = 0; row < 16; row++) {
    auto sums = a[row][0] * b[0];
    for (int k = 1; k < 16; k++) sums += a[row][k] * b[k];
    for (int column = 0; column < 8; column++)
      lanes[row % 8 * 4 + column / 2]->c[row / 8 * 2 + column % 2] += sums[column];
  }
}

}  // namespace emulator

template <class T> DEV T warp_sum(T value) { return emulator::butterfly(value, [](T a, T b) { return a + b; }); }
template <class T> DEV T warp_max(T value) { return emulator::butterfly(value, [](T a, T b) { return max(a, b); }); }
DEV u32 warp_max_u32(u32 value) { return warp_max(value); }
DEV u32 warp_min_u32(u32 value) { return ~warp_max(~value); }

DEV void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulator::Fragments mine = {c, {a0, a1, a2, a3}, {b0, b1}};
  emulator::join_warp(~0u, emulator::multiply, &mine);
}

DEV void mma_int8(int (&c)[4], uint4 a, uint2 b) {
  struct Operands { int* c; i8 a[4][4], b[2][4]; } mine = {c};
  __builtin_memcpy(mine.a, &a, sizeof a), __builtin_memcpy(mine.b, &b, sizeof b);
  emulator::with_warp(~0u, mine, [](Operands* const* lanes) {
    for (int row = 0; row < 16; row++)
      for (int column = 0; column < 8; column++) {
        int sum = 0;
        for (int t = 0; t < 4; t++) {
          const Operands &left = *lanes[row % 8 * 4 + t], &right = *lanes[column * 4 + t];
          for (int i = 0; i < 8; i++) sum += left.a[i / 4 * 2 + row / 8][i % 4] * right.b[i / 4][i % 4];
        }
        lanes[row % 8 * 4 + column / 2]->c[row / 8 * 2 + column % 2] += sum;
      }
  });
}

DEV void ldmatrix4(u32 (&r)[4], const void* shared) { emulator::load_matrices<false>(r, shared); }
DEV void ldmatrix4_transposed(u32 (&r)[4], const void* shared) { emulator::load_matrices<true>(r, shared); }

// ---- Memory ----

template <class T> DEV T* dynamic_shared() { return (T*)emulator::dynamic_shared_bytes; }
template <class T> DEV T load_streaming(const void* global) { return *(const T*)global; }
template <int BYTES> DEV u32 load_streaming_narrow(const void* global) {
  return BYTES == 1 ? *(const u8*)global : *(const u16*)global;
}
DEV uint4 load_if(bool wanted, const uint4* global) { return wanted ? *global : uint4{~0u, ~0u, ~0u, ~0u}; }  // NaNs
DEV void warp_prefetch_l2(const u8* global, int n_bytes) { emulator::require_aligned(global + n_bytes, 16); }
DEV void prefetch_l1(const void*) {}
DEV void prefetch_l2(const void*) {}

DEV void copy_async16(void* shared, const void* global, bool valid) {
  emulator::require_aligned(shared, 16);
  emulator::require_aligned(global, 16);
  emulator::start_copy(shared, valid ? global : nullptr);
}

DEV void commit_copies() { emulator::commit_copies(); }
template <int N> DEV void wait_copies() { emulator::wait_copies(N); }

DEV ulonglong2 load_from_host(const ulonglong2* host) {
  emulator::let_others_run();
  return {__atomic_load_n(&host->x, __ATOMIC_RELAXED), __atomic_load_n(&host->y, __ATOMIC_RELAXED)};
}

DEV void store_to_host(ulonglong2* host, ulonglong2 words) {
  __atomic_store_n(&host->x, words.x, __ATOMIC_RELAXED);
  __atomic_store_n(&host->y, words.y, __ATOMIC_RELAXED);
}

DEV u64 nanoseconds() { return emulator::nanoseconds(); }
