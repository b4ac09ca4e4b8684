// The rotation of a matrix's tile: see twin.py.
#pragma once
#include "layers/quantization/gguf/int8/operands.cuh"
#include "layers/quantization/gguf/tiles.cuh"

// Calls body(j, v) for each step of the rotated tile. v[i] has the lane's columns 8 j + 2 i and the next, as a C
// fragment. The transform of 256 is one of 16 within a lane, and one of 16 across lanes by the tensor cores.
template <class Format, class Body> DEV void rotate(const Format& tile, Body body) {
  constexpr u32 ONES = power_of_2(0), NEGATED = twice(0x8000);
  const int g = threadIdx.x % 32 / 4, common = threadIdx.x % 4 & g / 2;
  const u32 signs = ONES ^ ((common ^ common / 2) & 1 ? NEGATED : 0) ^ u32(g % 2) << 31;  // of H8, as a B fragment

  const Scales scales = tile.scales();
  u32 a[4][16];  // sixteen A fragments
  UNROLL for (int j = 0; j < 8; j++)
    UNROLL for (int h = 0; h < 2; h++) {
      u32 w[4];
      tile.decode(scales, h, j, w);
      UNROLL for (int p = 0; p < 4; p++) a[p % 2 * 2 + h][2 * j + p / 2] = hmul(w[p], flips(8 * j + 2 * p));
    }
  UNROLL for (int i = 0; i < 4; i++)
    hadamard(a[i], [](u32& x, u32& y) {
      const u32 sum = hfma(x, power_of_2(0), y);
      y = hsub(x, y), x = sum;
    });
  UNROLL for (int j = 0; j < 8; j++) {
    float v[4][4] = {};
    UNROLL for (int i = 0; i < 4; i++) {
      const int f = 2 * j + i / 2;
      mma(v[i], a[0][f], a[1][f], a[2][f], a[3][f], signs, i % 2 ? signs ^ NEGATED : signs);
    }
    body(j, v);
  }
}

// A step's A fragment for mma_int8(), from its rotated values and a factor for either of the lane's rows.
DEV uint4 step_codes(const float (&v)[4][4], const float (&factor)[2]) {
  const auto four = [&](int k, int h) {
    return codes(v[k][2 * h], v[k][2 * h + 1], v[k + 1][2 * h], v[k + 1][2 * h + 1], factor[h]);
  };
  return make_uint4(four(0, 0), four(0, 1), four(2, 0), four(2, 1));
}
