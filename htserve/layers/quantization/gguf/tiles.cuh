// What a kernel over tiles is made of. It is compiled with `type_macros(types)`. A matrix's tiles lie row-major.
#pragma once
#include "layers/quantization/gguf/formats/codebooks.cuh"
#include "layers/quantization/gguf/formats/floats.cuh"
#include "layers/quantization/gguf/formats/grids.cuh"
#include "layers/quantization/gguf/formats/integers.cuh"

// The whole block calls prepare_formats<TYPES>() before it decodes.
template <class... Formats> DEV void prepare_formats() { (Formats::prepare(), ...); }

// with_format<TYPES>(i, body) calls body(Format()) for the i-th of the types. `i` is the same across a warp.
template <class Format, class... Others, class Body> DEV void with_format(int i, Body body) {
  if constexpr (sizeof...(Others) == 0) body(Format());
  else if (i == 0) body(Format());
  else with_format<Others...>(i - 1, body);
}

// The warp's number in its block, in a way that tells the compiler that its lanes agree.
DEV int warp_index() { return shfl(threadIdx.x / 32, 0); }

// Adds the products of N_ROWS tiles of one column of tiles with N_GROUPS groups of 8 tokens. `x(m, j)` gives the lane's token
// of group m at its columns 8 j .. 8 j + 7. A sum is the tensor cores' C fragment: see mma().
template <class Format, int N_ROWS, int N_GROUPS, class X>
DEV void multiply_tiles(const Format (&tiles)[N_ROWS], X x, float (&sums)[N_ROWS][N_GROUPS][4]) {
  Scales scales[N_ROWS];
  UNROLL for (int r = 0; r < N_ROWS; r++) scales[r] = tiles[r].scales();
  UNROLL for (int j = 0; j < 8; j++) {
    uint4 b[N_GROUPS];
    UNROLL for (int m = 0; m < N_GROUPS; m++) b[m] = x(m, j);
    UNROLL for (int r = 0; r < N_ROWS; r++) {
      u32 upper[4], lower[4];
      tiles[r].decode(scales[r], 0, j, upper);
      tiles[r].decode(scales[r], 1, j, lower);
      UNROLL for (int m = 0; m < N_GROUPS; m++) mma(sums[r][m], upper[0], lower[0], upper[1], lower[1], b[m].x, b[m].y);
      UNROLL for (int m = 0; m < N_GROUPS; m++) mma(sums[r][m], upper[2], lower[2], upper[3], lower[3], b[m].z, b[m].w);
    }
  }
}
