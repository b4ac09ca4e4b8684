// Where a kernel stores a matmul's fp16 input. It takes `*x.arguments` as (u16* x, int x_columns, int x_tiled).
//
// Tiled order is [token / 8][column / 256][j][token % 8][t][8], for column % 256 = 64 t + 8 j + 0..7, which makes a
// warp's load of the tensor cores' B operand one run of 512 bytes. Otherwise the order is row-major.
#pragma once
#include "cuda/prelude.cuh"

constexpr float GLU_HEADROOM = 16;  // as in activations.py

// In u16 units. Eight columns from a multiple of 8 are contiguous and 16-byte aligned.
DEV int activation_index(int x_columns, int x_tiled, int token, int column) {
  if (!x_tiled) return token * x_columns + column;
  return ((token & ~7) * x_columns + (column & ~255) * 8) + (column & 56) * 32 + (token & 7) * 32 + (column & 192) / 8 +
         (column & 7);
}

// Whatever rounds a matmul's input to fp16 calls this, with Gpu.n_saturated. Values that fit cost no memory access.
template <class... Floats> DEV void count_saturated(u64* n_saturated, Floats... values) {
  if (((fabsf(values) > HALF_MAX) | ...)) atomicAdd(n_saturated, (u64(fabsf(values) > HALF_MAX) + ...));
}

// `column` is a multiple of 8.
DEV void store8(u16* x, int x_columns, int x_tiled, int token, int column, const float (&v)[8], u64* n_saturated) {
  *reinterpret_cast<uint4*>(x + activation_index(x_columns, x_tiled, token, column)) =
      make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
  count_saturated(n_saturated, v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]);
}
