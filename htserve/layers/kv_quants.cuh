// The quantizers of the KV cache: see kv_quants.py. `Quantizer<BITS>` supplies
//   pack(quants, column, value)  a warp stores the block at `column`, a value from each lane, and gets its scale
//   unpack(quants, column)       the eight quants from `column` on, a byte each, with ZERO added
#pragma once
#include "cuda/prelude.cuh"

constexpr int KV_BLOCK = 32;

template <int BITS> struct Quantizer;

template <> struct Quantizer<8> {
  static constexpr u32 ZERO = 128;

  static DEV float pack(u8* quants, int column, float value) {
    const int lane = threadIdx.x % 32;
    const float scale = warp_max(fabsf(value)) / 127;
    reinterpret_cast<i8*>(quants)[column + lane] = scale > 0 ? (i8)rintf(value / scale) : 0;
    return scale;
  }

  static DEV uint2 unpack(const u8* quants, int column) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(quants + column);
    return {bytes.x ^ 0x80808080, bytes.y ^ 0x80808080};
  }
};

template <> struct Quantizer<4> {
  static constexpr u32 ZERO = 8;

  static DEV float pack(u8* quants, int column, float value) {
    const int lane = threadIdx.x % 32;
    const u32 largest = __ballot_sync(~0u, fabsf(value) == warp_max(fabsf(value)));
    const float scale = shfl(value, max(__ffs(largest) - 1, 0)) / -8;  // no lane is the largest of a block of NaN
    // A fused multiply-add would round some values to the other side.
    const int quant = fminf(__fmul_rn(value, scale != 0 ? 1 / scale : 0.f) + 8.5f, 15.f);
    const int high = shfl_xor(quant, 16);
    if (lane < 16) quants[column / 2 + lane] = quant | high << 4;
    return scale;
  }

  static DEV uint2 unpack(const u8* quants, int column) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(quants + column / KV_BLOCK * 16 + column % 16);
    const int shift = column / 16 % 2 * 4;
    return {bytes.x >> shift & 0x0f0f0f0f, bytes.y >> shift & 0x0f0f0f0f};
  }
};

// The Walsh-Hadamard transform of a block is a butterfly for each bit of the column, in any order, times this.
constexpr float HADAMARD_SCALE = 0.17677669529663687f;  // KV_BLOCK ** -0.5

DEV void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b, a = sum;
}

DEV float butterfly_lanes(float value, int mask) {
  const float other = shfl_xor(value, mask);
  return threadIdx.x & mask ? other - value : other + value;
}

// Of a block that has a value in each lane.
DEV float hadamard(float value) {
  UNROLL for (int mask = 1; mask < KV_BLOCK; mask *= 2) value = butterfly_lanes(value, mask);
  return value * HADAMARD_SCALE;
}
