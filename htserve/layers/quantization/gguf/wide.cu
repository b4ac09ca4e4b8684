// The product for tens to hundreds of tokens, where the activations' traffic counts too. A block's warps each take a
// strip, and go through the same columns together, so that they read activations from one copy in shared memory.
//
// STRIPS  strips, and so warps, in a block    ROWS       rows of tiles in a strip
// GROUPS  groups of 8 tokens in a block       REGISTERS  a thread's budget
// SPLIT   a block takes one slice, not all, and add_slices finishes the product: most matrices need that to fill a card
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/product.cuh"

constexpr int STAGE = GROUPS * 256;  // one column of tiles' worth of activations, in 16-byte words

// A block's way through the columns of tiles, slice by slice. It has ended when `column` reaches the width.
struct Walk {
  int slice, column;

  DEV Walk next(int n_slices, int width) const {
    const bool turns = !SPLIT && column + n_slices >= width && slice + 1 < n_slices;
    return turns ? Walk{slice + 1, slice + 1} : Walk{slice, column + n_slices};
  }
};

// `width` and `height` are the matrix's, in tiles. `slices` is [n_slices, groups, height] fragments.
// Grid (blocks of tokens, blocks of strips, n_slices if SPLIT), and two stages of shared memory.
extern "C" __global__ void __maxnreg__(REGISTERS) wide(PARTS_PARAMETERS, int width, const uint4* x, PRODUCT_PARAMETERS,
                                                       int prefetch, int n_slices, int height, float4* slices) {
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

  float4 totals[ROWS][GROUPS] = {};
  with_format<TYPES>(strip.part.type, [&](auto format) {
    using Format = decltype(format);
    Format tiles[ROWS];
    const u8* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = strip.template row<Format>(r, width);
    const auto load = [&](int column) {
      UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(rows[r] + column * Format::TILE_BYTES, lane);
    };
    const auto ask_for = [&](int column) {
      if (prefetch == PREFETCH_ALWAYS && column < width)
        UNROLL for (int r = 0; r < ROWS; r++)
          warp_prefetch_l2(rows[r] + column * Format::TILE_BYTES, Format::TILE_BYTES);
    };

    Walk walk = {int(blockIdx.z), int(blockIdx.z)};
    load(walk.column);
    ask_for(walk.next(n_slices, width).column);
    wait_for_previous_kernel();
    stage(walk.column, stages);

    int current = 0;
    NO_UNROLL do {
      float sums[ROWS][GROUPS][4] = {};
      const int slice = walk.slice;
      NO_UNROLL do {
        walk = walk.next(n_slices, width);
        wait_copies<0>();
        sync_from_any_path();  // this stage has arrived, and every warp is done with the other
        if (walk.column < width) stage(walk.column, stages + (current ^ STAGE));
        ask_for(walk.next(n_slices, width).column);
        const uint4* staged = stages + current + lane;
        multiply_tiles<Sums::SHRUNK>(tiles, [&](int m, int j) { return staged[256 * m + 32 * j]; }, sums);
        if (walk.column < width) load(walk.column);
        current ^= STAGE;
      } while (walk.column < width && walk.slice == slice);
      unshrink<Format>(sums);
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int m = 0; m < GROUPS; m++) totals[r][m] = totals[r][m] + fragment(sums[r][m]);
    } while (!SPLIT && walk.column < width);
  });

  float4* ups = reinterpret_cast<float4*>(stages) + warp / 2 * ROWS * GROUPS * 32 + lane;
  if (!SPLIT && gated) {  // each odd warp hands its totals to the gate's warp before it
    static_assert(STRIPS / 2 * ROWS * GROUPS * 32 <= 2 * STAGE);
    __syncthreads();
    if (warp % 2)
      UNROLL for (int i = 0; i < ROWS * GROUPS; i++) ups[32 * i] = totals[i / GROUPS][i % GROUPS];
    __syncthreads();
    if (warp % 2) return;
  }
  UNROLL for (int i = 0; i < ROWS * GROUPS; i++) {
    const int r = i / GROUPS, m = i % GROUPS, place = strip.place + r, group = first_group + m;
    if (!strip.has(r) || group >= n_groups) continue;
    if (SPLIT) slices[((blockIdx.z * n_groups + group) * height + place) * 32 + lane] = totals[r][m];
    else if (gated) Destination(PRODUCT, place, group).store_gated(totals[r][m], ups[32 * i]);
    else Destination(PRODUCT, place, group).store(totals[r][m]);
  }
}
