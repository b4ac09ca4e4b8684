#include "layers/quantization/gguf/int8/rotation.cuh"
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/stack.cuh"

constexpr int WARPS = 4;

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
      rotate(tile[0], [&](int j, const float (&v)[4][4]) { steps[32 * j] = step_codes(v, factor); });
    });
  });
}
