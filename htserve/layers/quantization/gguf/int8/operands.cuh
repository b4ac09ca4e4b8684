// What the two operands share: see twin.py for their values.
//
// A step is the 32 columns of one mma_int8(): 64 t + 8 j + 0..7 of a tile, for one j and every t. Both operands lie as
// the tensor cores' fragments, so copies and loads are contiguous:
//   weights  [row / 16][step][lane]   16 bytes each
//   tokens   [token / 8][step][lane]  8 bytes each, which is the tiled order of activations.cuh
#pragma once
#include "cuda/prelude.cuh"

constexpr u64 FLIPS = 0x9e3779b97f4a7c15;  // as in twin.py
constexpr float LARGEST_CODE = 127;

// What the pair of columns from `column` on is multiplied by before its transform, as halves: 1/16 or -1/16.
DEV constexpr u32 flips(int column) {
  const u32 bits = FLIPS >> column % 64;
  return 0x2c002c00 | (bits & 1) << 15 | (bits & 2) << 30;
}

// The fast Walsh-Hadamard transform. `butterfly(a, b)` turns them into a + b and a - b.
template <class T, int N, class Butterfly> DEV void hadamard(T (&v)[N], Butterfly butterfly) {
  UNROLL for (int bit = 1; bit < N; bit *= 2)
    UNROLL for (int i = 0; i < N; i++)
      if (!(i & bit)) butterfly(v[i], v[i | bit]);
}

DEV float codes_per_unit(float peak) { return peak > 0 ? LARGEST_CODE / peak : 0.f; }

// Four values times `factor`, as int8. Adding 1.5 * 2^23 rounds a float to an integer in its low bits.
DEV u32 codes(float a, float b, float c, float d, float factor) {
  const auto code = [&](float value) { return __float_as_uint(fmaf(value, factor, 0x1.8p23f)); };
  return prmt(prmt(code(a), code(b), 0x40), prmt(code(c), code(d), 0x40), 0x5410);
}
