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

// SHRUNK sums are quicker to make for some formats, and must go through unshrink() when they are complete.
enum class Sums { PLAIN, SHRUNK };

template <class Format, int N_ROWS, int N_GROUPS> DEV void unshrink(float (&sums)[N_ROWS][N_GROUPS][4]) {
  UNROLL for (int r = 0; r < N_ROWS; r++)
    UNROLL for (int i = 0; i < 4 * N_GROUPS; i++) sums[r][i / 4][i % 4] *= Format::SHRINK;
}

// A row's sums take on its gain while a tile's products are added. Powers of two change no rounding.
template <int N_GROUPS> DEV void amplify(float (&sums)[N_GROUPS][4], u32 gain) {
  const float2 rows = unpack(gain);
  UNROLL for (int i = 0; i < 4 * N_GROUPS; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? rows.x : rows.y;
}

DEV u32 inverse(u32 powers_of_2) { return 2 * power_of_2(0) - powers_of_2; }

// Adds the products of N_ROWS tiles of one column of tiles with N_GROUPS groups of 8 tokens. `x(m, j)` gives the lane's
// token of group m at its columns 8 j .. 8 j + 7. A sum is the tensor cores' C fragment: see mma().
template <Sums SUMS = Sums::PLAIN, class Format, int N_ROWS, int N_GROUPS, class X>
DEV void multiply_tiles(const Format (&tiles)[N_ROWS], X x, float (&sums)[N_ROWS][N_GROUPS][4]) {
  constexpr bool SHRUNK = SUMS == Sums::SHRUNK && Format::SHRINK > 1;
  Scales scales[N_ROWS];
  UNROLL for (int r = 0; r < N_ROWS; r++)
    if constexpr (SHRUNK) scales[r] = tiles[r].shrunk_scales();
    else scales[r] = tiles[r].scales();
  if constexpr (SHRUNK && Format::HAS_GAIN)
    UNROLL for (int r = 0; r < N_ROWS; r++) amplify(sums[r], scales[r].gain);
  UNROLL for (int j = 0; j < 8; j++) {
    uint4 b[N_GROUPS];
    UNROLL for (int m = 0; m < N_GROUPS; m++) b[m] = x(m, j);
    UNROLL for (int r = 0; r < N_ROWS; r++) {
      u32 w[2][4];
      UNROLL for (int h = 0; h < 2; h++)
        if constexpr (SHRUNK) tiles[r].decode_shrunk(scales[r], h, j, w[h]);
        else tiles[r].decode(scales[r], h, j, w[h]);
      UNROLL for (int m = 0; m < N_GROUPS; m++) mma(sums[r][m], w[0][0], w[1][0], w[0][1], w[1][1], b[m].x, b[m].y);
      UNROLL for (int m = 0; m < N_GROUPS; m++) mma(sums[r][m], w[0][2], w[1][2], w[0][3], w[1][3], b[m].z, b[m].w);
    }
  }
  if constexpr (SHRUNK && Format::HAS_GAIN)
    UNROLL for (int r = 0; r < N_ROWS; r++) amplify(sums[r], inverse(scales[r].gain));
}
