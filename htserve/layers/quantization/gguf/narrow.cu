// The product for a few tokens, where only the weights' bytes count. A warp takes one slice of one strip, and reads its
// activations through L1.
//
// SLICES     the matrix's slices        STRIPS  strips in a block; even for a gated product
// ROWS       rows of tiles in a strip   GROUPS  groups of 8 tokens in a block
// REGISTERS  a thread's budget, which decides how many blocks run at once
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/product.cuh"

// `width` is the matrix's, in tiles. With `chosen`, strip i is the part's row of tiles chosen[i], of `n_chosen`.
// Grid (blocks of tokens, blocks of strips).
extern "C" __global__ void __maxnreg__(REGISTERS)
    narrow(PARTS_PARAMETERS, int width, const uint4* x, PRODUCT_PARAMETERS, int prefetch, const int* chosen,
           int n_chosen) {
  __shared__ float4 partial[STRIPS][ROWS][GROUPS][SLICES][32];
  const Part parts[] = PARTS;
  const int lane = threadIdx.x % 32, warp = warp_index(), slice = warp % SLICES, own = warp / SLICES;
  const int first_group = blockIdx.x * GROUPS;
  let_next_kernel_start();
  prepare_formats<TYPES>();

  Strip<ROWS> strip(parts, blockIdx.y * STRIPS + own, gated);
  if (chosen) {
    wait_for_previous_kernel();
    strip.first = strip.place < n_chosen ? chosen[strip.place] : strip.part.height;
  }

  float sums[ROWS][GROUPS][4] = {};
  if (!strip.has(0) || slice >= width) wait_for_previous_kernel();
  else with_format<TYPES>(strip.part.type, [&](auto format) {
    using Format = decltype(format);
    constexpr int STEP = SLICES * Format::TILE_BYTES;
    Format tiles[ROWS];
    const u8* at[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      at[r] = strip.template row<Format>(r, width) + slice * Format::TILE_BYTES;
      tiles[r].load(at[r], lane);
    }
    int left = width - slice;
    const auto prefetch_next = [&] {
      if (lane == 0 && left > SLICES)
        UNROLL for (int r = 0; r < ROWS; r++) prefetch_l2_bulk(at[r] + STEP, Format::TILE_BYTES);
    };
    if (prefetch == PREFETCH_ONCE) prefetch_next();

    const uint4* tokens[GROUPS];  // lanes beyond the last token read that one again, which costs no traffic
    UNROLL for (int m = 0; m < GROUPS; m++) {
      const int token = min(8 * (first_group + m) + lane / 4, n_tokens - 1);
      tokens[m] = x + activation_index(256 * width, 1, token, 256 * slice + lane % 4 * 64) / 8;
    }
    wait_for_previous_kernel();
    if (prefetch == PREFETCH_ALWAYS) prefetch_next();

    NO_UNROLL while (left > 0) {
      multiply_tiles<Sums::SHRUNK>(tiles, [&](int m, int j) { return tokens[m][32 * j]; }, sums);
      left -= SLICES;
      if (left > 0) UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(at[r] += STEP, lane);
      if (prefetch == PREFETCH_ALWAYS) prefetch_next();
      UNROLL for (int m = 0; m < GROUPS; m++) tokens[m] += SLICES * 256;
    }
    unshrink<Format>(sums);
  });

  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int m = 0; m < GROUPS; m++) partial[own][r][m][slice][lane] = fragment(sums[r][m]);
  __syncthreads();
  if (gated && own % 2) return;
  NO_UNROLL for (int i = slice; i < ROWS * GROUPS && strip.has(i / GROUPS); i += SLICES) {
    const int r = i / GROUPS, m = i % GROUPS;
    const auto total = [&](int of) {
      float4 sum = partial[of][r][m][0][lane];
      UNROLL for (int s = 1; s < SLICES; s++) sum = sum + partial[of][r][m][s][lane];
      return sum;
    };
    if (STRIPS > 1 && gated) PRODUCT.store_gated(strip.place + r, first_group + m, total(own), total(own + 1));
    else PRODUCT.store(strip.place + r, first_group + m, total(own));
  }
}
