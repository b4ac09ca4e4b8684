#include "layers/quantization/gguf/int8/operands.cuh"
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/stack.cuh"

constexpr int WARPS = 4;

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

// The parts' strips from `first` on -> rotated int8, and each row's scale. A block takes a row of tiles.
// It decodes them twice, since a scale needs its whole row and no block could hold that. The second read finds L2 warm.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    quantize_weights(PARTS_PARAMETERS, int width, int first, int gated, uint4* out, float* scales) {
  __shared__ float peaks[WARPS][16];
  const Part parts[] = PARTS;
  const int lane = threadIdx.x % 32, warp = warp_index(), n_tiles = (width - warp + WARPS - 1) / WARPS;
  const Strip<1> strip(parts, first + blockIdx.x, gated);
  let_next_kernel_start();
  prepare_formats<TYPES>();

  with_format<TYPES>(strip.part.type, [&](auto record) {
    using Format = decltype(record);
    const u8* tiles = strip.template row<Format>(0, width) + warp * Format::TILE_BYTES;
    float peak[2] = {};
    for_each_tile<Format>(tiles, WARPS, n_tiles, [&](const Format (&tile)[1], int) {
      rotate(tile[0], [&](int, const float (&v)[4][4]) {
        UNROLL for (int i = 0; i < 16; i++) peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], fabsf(v[i / 4][i % 4]));
      });
    });
    UNROLL for (int h = 0; h < 2; h++) {
      UNROLL for (int bit = 1; bit < 4; bit *= 2) peak[h] = fmaxf(peak[h], shfl_xor(peak[h], bit));
      if (lane % 4 == 0) peaks[warp][lane / 4 + 8 * h] = peak[h];
    }
    __syncthreads();
    wait_for_previous_kernel();

    float factor[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const int row = lane / 4 + 8 * h;
      UNROLL for (int other = 0; other < WARPS; other++) peak[h] = fmaxf(peak[h], peaks[other][row]);
      if (warp == 0 && lane % 4 == 0) scales[16 * blockIdx.x + row] = peak[h] / LARGEST_CODE;
      factor[h] = codes_per_unit(peak[h]);
    }
    for_each_tile<Format>(tiles, WARPS, n_tiles, [&](const Format (&tile)[1], int i) {
      uint4* steps = out + ((i64)blockIdx.x * width + warp + WARPS * i) * 256 + lane;
      rotate(tile[0], [&](int j, const float (&v)[4][4]) {
        const auto four = [&](int k, int h) {
          return codes(v[k][2 * h], v[k][2 * h + 1], v[k + 1][2 * h], v[k + 1][2 * h + 1], factor[h]);
        };
        steps[32 * j] = make_uint4(four(0, 0), four(0, 1), four(2, 0), four(2, 1));
      });
    });
  });
}
