// The experts in decoding, for a few tokens: each pair is worked out alone, for the least latency. Blocks that take the
// same rows of tiles are neighbours, so tokens that chose the same expert share its read in L2.
//
// Macros: those of decoding.cuh.
#include "layers/moe/decoding.cuh"

// A C fragment whose columns all hold one token's products.
DEV float4 multiply(const Slice& slice, const u16* x, int token) {
  const uint4* words = token_words(x, slice.w.width, token) + 256 * slice.first;
  const int count = slice.is_empty() ? 0 : (slice.w.width - slice.first + slice.step - 1) / slice.step;
  float sums[1][1][4] = {};
  with_format<TYPES>(slice.w.type, [&](auto format) {
    using Format = decltype(format);
    for_each_tile<Format>(slice.start<Format>(), slice.step, count, [&](const auto& tile, int i) {
      wait_for_previous_kernel();
      multiply_tiles<Sums::SHRUNK>(tile, [&](int, int j) { return words[256 * i * slice.step + 32 * j]; }, sums);
    });
    unshrink<Format>(sums);
  });
  return fragment(sums[0][0]);
}

DEV void save_column(float (&values)[16], float4 sums) {
  if (const int lane = threadIdx.x % 32; lane % 4 == 0) values[lane / 4] = sums.x, values[lane / 4 + 8] = sums.z;
}

// Grid (pairs, rows of tiles with their padding).
extern "C" __global__ void __launch_bounds__(64 * SLICES) gate_up(GATE_UP_PARAMETERS, const Choice* choices) {
  __shared__ float partial[2 * SLICES][16];
  const GateUp self = GATE_UP;
  const int warp = warp_index(), pair = blockIdx.x, token = pair / CHOICES, row = blockIdx.y;
  const Slice slice = self.slice(is_routed(pair), row, warp);
  prepare_formats<TYPES>();
  wait_for_previous_kernel();
  let_next_kernel_start();  // in this order, so that `down` may read the choices and addresses as soon as it starts

  const int matrix = self.matrix(pair, choices[pair].expert);
  const float scale = SCALING.of(token);
  if (matrix < 0) return;
  save_column(partial[warp], multiply(slice.of(matrix), x, token));
  __syncthreads();
  if (const int i = threadIdx.x; i < 16)
    self.store(pair, matrix, 16 * row + i, scale, [&](int warp) { return partial[warp][i]; });
}

// DOWN_SLICES warps take a choice, and load its weights while `gate_up` runs. Grid (tokens, rows of tiles).
extern "C" __global__ void __launch_bounds__(32 * SUMMED * DOWN_SLICES) down(DOWN_PARAMETERS, const Choice* choices) {
  __shared__ Down::Partial partial[SUMMED];
  __shared__ Choice own[SUMMED];
  const Down self = DOWN;
  const int warp = warp_index(), lane = threadIdx.x % 32, nth = warp / DOWN_SLICES, nth_slice = warp % DOWN_SLICES;
  const int token = blockIdx.x, pair = token * CHOICES + nth, row = blockIdx.y, column = 16 * row + lane % 16;
  let_next_kernel_start();
  prepare_formats<TYPES>();

  const int matrix = self.matrix(pair, __ldcg(&choices[pair].expert));
  if (lane == 0 && nth_slice == 0) own[nth] = {matrix, __ldcg(&choices[pair].weight)};
  const float2 preloaded = warp == 0 ? self.preload(token, column) : make_float2(0, 0);
  const Slice slice = self.slice(nth < USED, row, nth_slice).of(matrix);
  const auto times = [&](const u16* x, int token) { return multiply(slice, x, token); };
  save_column(partial[nth][nth_slice], self.product(slice, pair, times));
  wait_for_previous_kernel();
  __syncthreads();
  if (warp == 0) self.store(token, column, lane < 16, preloaded, own, partial);
}
