// The product for a few tokens, where only the weights' bytes count. A warp takes one slice of one strip, and reads its
// activations through L1.
//
// SLICES     the matrix's slices                 STRIPS  strips in a block; even for a gated product
// ROWS       rows of tiles that a warp holds     TURNS   how many such it takes, one after the other
// REGISTERS  a thread's budget                   GROUPS  groups of 8 tokens in a block
#include "layers/quantization/gguf/parts.cuh"
#include "layers/quantization/gguf/product.cuh"

// A warp's way through its slice of a strip.
struct Walk {
  int row, column;

  DEV Walk next(int slice, int width) const {
    return column + SLICES < width ? Walk{row, column + SLICES} : Walk{row + ROWS, slice};
  }
};

// `width` is the matrix's, in tiles. With `chosen`, strip i is the part's row of tiles chosen[i].
// Grid (blocks of tokens, blocks of strips).
extern "C" __global__ void __maxnreg__(REGISTERS)
    narrow(PARTS_PARAMETERS, int width, const u16* x, PRODUCT_PARAMETERS, int prefetch, const int* chosen) {
  constexpr int HEIGHT = TURNS * ROWS;  // of a strip
  __shared__ float4 partial[STRIPS][HEIGHT][GROUPS][SLICES][32];
  const Part parts[] = PARTS;
  const int lane = threadIdx.x % 32, warp = warp_index(), slice = warp % SLICES, own = warp / SLICES;
  const int first_group = blockIdx.x * GROUPS;
  let_next_kernel_start();
  prepare_formats<TYPES>();

  Strip<HEIGHT> strip(parts, blockIdx.y * STRIPS + own, gated);
  if (chosen) {
    wait_for_previous_kernel();
    strip.first = chosen[strip.place];
  }

  if (!strip.has(0) || slice >= width) wait_for_previous_kernel();
  else with_format<TYPES>(strip.part.type, [&](auto format) {
    using Format = decltype(format);
    const int n_rows = min(HEIGHT, strip.part.height - strip.first);
    const auto tile = [&](Walk at, int r) {
      return strip.template row<Format>(at.row + r, width) + at.column * Format::TILE_BYTES;
    };
    Format tiles[ROWS];
    const auto load = [&](Walk at) { UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(tile(at, r), lane); };
    const auto ask_for = [&](Walk at) {
      if (at.row < n_rows)
        UNROLL for (int r = 0; r < ROWS; r++) warp_prefetch_l2(tile(at, r), Format::TILE_BYTES);
    };

    Walk walk = {0, slice};
    load(walk);
    if (prefetch == PREFETCH_ONCE) ask_for(walk.next(slice, width));
    const uint4* tokens[GROUPS];  // lanes beyond the last token read that one again, which costs no traffic
    const auto token = [&](int m) { return 8 * (first_group + m) + lane / 4; };
    UNROLL for (int m = 0; m < GROUPS; m++) tokens[m] = token_words(x, width, min(token(m), n_tokens - 1));
    wait_for_previous_kernel();
    if (slice < GROUPS) PRODUCT.prefetch(strip.place, first_group + slice);

    NO_UNROLL for (int row = 0; row < n_rows; row += ROWS) {
      float sums[ROWS][GROUPS][4] = {};
      NO_UNROLL do {
        const int at = 256 * walk.column;
        walk = walk.next(slice, width);
        if (prefetch == PREFETCH_ALWAYS) ask_for(walk);
        const auto input = [&](int m, int j) {  // junk reaches only a column of the product that is not stored
          const uint4* word = tokens[m] + at + 32 * j;
          return Format::CROWDS_L1 && GROUPS == 1 ? load_if(token(m) < n_tokens, word) : *word;
        };
        multiply_tiles<Sums::SHRUNK>(tiles, input, sums);
        if (walk.row < n_rows) load(walk);
      } while (walk.row == row);
      unshrink<Format>(sums);
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int m = 0; m < GROUPS; m++) partial[own][row + r][m][slice][lane] = fragment(sums[r][m]);
    }
  });

  // A warp that has a fragment to store gets ready for that while the others end.
  const auto stores = [&](int i) { return i < HEIGHT * GROUPS && strip.has(i / GROUPS) && !(gated && own % 2); };
  if (!stores(slice)) return sync_from_any_path();
  NO_UNROLL for (int i = slice; stores(i); i += SLICES) {
    const int r = i / GROUPS, m = i % GROUPS;
    const Destination destination(PRODUCT, strip.place + r, first_group + m);
    if (i == slice) sync_from_any_path();
    const auto total = [&](int of) {
      float4 sum = partial[of][r][m][0][lane];
      UNROLL for (int s = 1; s < SLICES; s++)
        if (s < width) sum = sum + partial[of][r][m][s][lane];
      return sum;
    };
    if (STRIPS > 1 && gated) destination.store_gated(total(own), total(own + 1));
    else destination.store(total(own));
    if (HEIGHT * GROUPS <= SLICES) break;
  }
}
