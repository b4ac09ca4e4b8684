// The product for tens to hundreds of tokens, where the activations' traffic counts too. A block's warps each take a strip,
// and go through the same columns together, so that they read activations from one copy in shared memory.
//
// STRIPS  strips, and so warps, in a block    ROWS       rows of tiles in a strip
// GROUPS  groups of 8 tokens in a block       REGISTERS  a thread's budget
// SPLIT   a block takes one slice, not all, and add_slices finishes the product: for matrices too short to fill the card
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/product.cuh"

constexpr int STAGE = GROUPS * 256;  // one column of tiles' worth of activations, in 16-byte words

// `width` is the matrix's, in tiles. `slices` is [n_slices, rows of tiles, groups] fragments, with a gate's rows first.
// Grid (blocks of tokens, blocks of strips, n_slices if SPLIT), and two stages of shared memory.
extern "C" __global__ void __maxnreg__(REGISTERS)
    wide(PARTS_PARAMETERS, int width, const uint4* x, PRODUCT_PARAMETERS, int n_slices, float4* slices, int height, int ahead) {
  uint4* stages = dynamic_shared<uint4>();
  const Part parts[] = PARTS;
  const int lane = threadIdx.x % 32, warp = warp_index();
  const int first_group = blockIdx.x * GROUPS, n_groups = (n_tokens + 7) / 8;
  const Strip<ROWS> strip(parts, blockIdx.y * STRIPS + warp, gated && !SPLIT);
  let_next_kernel_start();
  prepare_formats<TYPES>();

  const auto stage = [&](int column, uint4* to) {
    UNROLL for (int m = 0; m < GROUPS; m++) {
      const uint4* from = x + (min(first_group + m, n_groups - 1) * width + column) * 256 + threadIdx.x;
      UNROLL for (int i = 0; i < 256; i += 32 * STRIPS) copy_async16(to + 256 * m + i + threadIdx.x, from + i, true);
    }
    commit_copies();
  };

  float sums[ROWS][GROUPS][4] = {};
  float4 totals[ROWS][GROUPS] = {};
  with_format<TYPES>(strip.part.type, [&](auto format) {
    using Format = decltype(format);
    const u8* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = strip.template row<Format>(r, width);
    const auto load = [&](Format(&tiles)[ROWS], int column) {
      UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(rows[r] + column * Format::TILE_BYTES, lane);
    };
    const auto advance = [&](int& column, int& slice) {  // to `width` or beyond after the last
      column += n_slices;
      if (!SPLIT && column >= width && slice + 1 < n_slices) column = ++slice;
    };

    int column = blockIdx.z, slice = column;
    Format tiles[ROWS];
    load(tiles, column);
#if !DOUBLE
    int far = column, far_slice = slice;
    const auto prefetch = [&] {
      advance(far, far_slice);
      if (lane == 0 && far < width)
        UNROLL for (int r = 0; r < ROWS; r++) prefetch_l2_bulk(rows[r] + far * Format::TILE_BYTES, Format::TILE_BYTES);
    };
    NO_UNROLL for (int i = 0; i < ahead; i++) prefetch();
#endif
    wait_for_previous_kernel();
    stage(column, stages);

    NO_UNROLL for (int current = 0;; current ^= STAGE) {
      const int this_slice = slice;
      advance(column, slice);
      wait_copies<0>();
      sync_from_any_path();
      if (column < width) stage(column, stages + (current ^ STAGE));
#if DOUBLE
      Format coming[ROWS];
      if (column < width) load(coming, column);
#else
      if (ahead) prefetch();
#endif
      multiply_tiles(tiles, [&](int m, int j) { return stages[current + 256 * m + 32 * j + lane]; }, sums);
#if !DOUBLE
      if (column < width) load(tiles, column);
#endif
      if (!SPLIT && (slice != this_slice || column >= width))
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < GROUPS; m++) {
          totals[r][m] = totals[r][m] + fragment(sums[r][m]);
          UNROLL for (int i = 0; i < 4; i++) sums[r][m][i] = 0;
        }
      if (column >= width) break;
#if DOUBLE
      UNROLL for (int r = 0; r < ROWS; r++) tiles[r] = coming[r];
#endif
    }
  });

  float4* exchange = reinterpret_cast<float4*>(stages) + warp / 2 * ROWS * GROUPS * 32 + lane;
  if (!SPLIT && gated) {
    static_assert(SPLIT || STRIPS / 2 * ROWS * GROUPS * 32 <= 2 * STAGE);
    __syncthreads();
    if (warp % 2)
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < GROUPS; m++) exchange[(r * GROUPS + m) * 32] = totals[r][m];
    __syncthreads();
    if (warp % 2) return;
  }
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < GROUPS; m++) {
    const int place = strip.place + r, group = first_group + m;
    if (!strip.has(r) || group >= n_groups) continue;
    if (SPLIT) slices[((blockIdx.z * height + place) * n_groups + group) * 32 + lane] = fragment(sums[r][m]);
    else if (gated) PRODUCT.store_gated(place, group, totals[r][m], exchange[(r * GROUPS + m) * 32]);
    else PRODUCT.store(place, group, totals[r][m]);
  }
}
