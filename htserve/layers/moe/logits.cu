// A router's product in decoding. Its matrix is mostly fp32 and has few rows, so each block has much to read. A warp
// therefore decodes its first tile into registers before its wait, where narrow.cu would only bring it to L2.
//
// Macros: TYPES; SLICES, the warps that share a row of tiles; REGISTERS, a thread's budget.
#include "layers/quantization/gguf/stack.cuh"

// A tile as fp16, which multiplies as any format does.
struct Decoded {
  static constexpr int SHRINK = 1;
  static constexpr bool HAS_GAIN = false;
  u32 pairs[8][2][4];

  template <class Format> DEV void load(const u8* source) {
    Format tile;
    tile.load(source, threadIdx.x % 32);
    const Scales scales = tile.scales();
    UNROLL for (int i = 0; i < 16; i++) tile.decode(scales, i % 2, i / 2, pairs[i / 2][i % 2]);
  }

  DEV Scales scales() const { return {}; }
  DEV void decode(const Scales&, int h, int j, u32 (&w)[4]) const {
    UNROLL for (int p = 0; p < 4; p++) w[p] = pairs[j][h][p];
  }
};

// `logits` is fp32 [n_tokens, 16 * rows of tiles]: the routed experts', and from the next tile on the shared one's.
// Grid (groups of 8 tokens, rows of tiles of both stacks).
extern "C" __global__ void __maxnreg__(REGISTERS)
score_experts(STACK_PARAMETERS(routed), STACK_PARAMETERS(shared), const u16* x, SCALING_PARAMETERS, int n_tokens,
              float* logits) {
  __shared__ float4 partial[SLICES][32];
  const int lane = threadIdx.x % 32, slice = warp_index(), first_token = 8 * blockIdx.x;
  const bool is_routed = blockIdx.y < routed_height;
  const Stack w = is_routed ? STACK(routed) : STACK(shared);
  const int row = is_routed ? blockIdx.y : 0;
  const Cell cell = {lane % 16, int(threadIdx.x / 16)};
  let_next_kernel_start();
  prepare_formats<TYPES>();

  Decoded tile[1];
  const auto load = [&](int column) {
    if (column < w.width)
      with_format<TYPES>(w.type, [&](auto format) {
        using Format = decltype(format);
        tile[0].load<Format>(w.tile<Format>(0, row, column));
      });
  };
  load(slice);
  const uint4* words = token_words(x, w.width, min(first_token + lane / 4, n_tokens - 1));
  wait_for_previous_kernel();
  if (x_squares) prefetch_l1(x_squares + min(first_token + lane % 8, n_tokens - 1));
  float sums[1][1][4] = {};
  NO_UNROLL for (int column = slice; column < w.width; load(column += SLICES))
    multiply_tiles(tile, [&](int, int j) { return words[256 * column + 32 * j]; }, sums);
  partial[slice][lane] = make_float4(sums[0][0][0], sums[0][0][1], sums[0][0][2], sums[0][0][3]);
  __syncthreads();
  const int token = first_token + cell.token;
  if (cell.token >= 8 || token >= n_tokens) return;
  float sum = 0;
  UNROLL for (int s = 0; s < SLICES; s++) sum += cell.in(partial[s]);
  logits[16 * (token * gridDim.y + blockIdx.y) + cell.row] = SCALING.of(token) * sum;
}
