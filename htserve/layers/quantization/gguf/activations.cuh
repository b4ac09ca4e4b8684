// Where a kernel stores a matmul's fp16 input. It takes `*x.arguments` as (u16* x, int x_columns, int x_tiled).
//
// Tiled order is [token / 8][column / 256][j][token % 8][t][8], for column % 256 = 64 t + 8 j + 0..7, which makes a
// warp's load of the tensor cores' B operand one run of 512 bytes. Otherwise the order is row-major.
#pragma once
#include "cuda/prelude.cuh"

constexpr float GLU_HEADROOM = 16, NORM_HEADROOM = 64, SQUARES_UNIT = 0x1p-24f;  // as in activations.py

#define SCALING_PARAMETERS float x_scale, const u64 *x_squares, int x_length, float eps
#define SCALING Scaling{x_scale, x_squares, x_length, eps}

// What a product with these activations is still to be multiplied by.
struct Scaling {
  float scale;
  const u64* squares;  // if their rows of `length` are still to be divided by their rms
  int length;
  float eps;

  DEV float of(int token) const {
    return squares ? scale * rsqrtf(fmaf(squares[token], __fdividef(SQUARES_UNIT, length), eps)) : scale;
  }
};

// Adds a part of a row's sum of squares to its count.
DEV void add_squares(u64* squares, float sum) { atomicAdd(squares, (u64)rintf(sum / SQUARES_UNIT)); }

// In u16 units. Eight columns from a multiple of 8 are contiguous and 16-byte aligned.
DEV int activation_index(int x_columns, int x_tiled, int token, int column) {
  if (!x_tiled) return token * x_columns + column;
  return ((token & ~7) * x_columns + (column & ~255) * 8) + (column & 56) * 32 + (token & 7) * 32 + (column & 192) / 8 +
         (column & 7);
}

// Where a lane's share of a token starts, in tiled activations `width` tiles wide. Its word j of a column of tiles is
// at 256 * column + 32 * j.
DEV const uint4* token_words(const u16* x, int width, int token) {
  return reinterpret_cast<const uint4*>(x) + activation_index(256 * width, 1, token, threadIdx.x % 4 * 64) / 8;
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
