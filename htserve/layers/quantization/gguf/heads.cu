// Each head's input times that head's matrix, or its transpose: see heads.py. A warp takes 8 tokens of one head,
// and sums in one chain, so the batch cannot change a token's bits. Grid (tokens / 8, heads, strips / WARPS).
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"
#include "layers/quantization/gguf/stack.cuh"

using Format = TYPES;
constexpr int WARPS = 4, ROWS = 2;

// x is fp32 [n_tokens, heads, n_inputs] with these strides, and y fp32 [n_tokens, heads, n_outputs].
#define PARAMETERS                                                                                              \
  STACK_PARAMETERS(w), const float *x, int token_stride, int head_stride, int n_tokens, int n_inputs, float *y, \
      int n_outputs, u64 *n_saturated

DEV const float* own_input(const float* x, int token_stride, int head_stride, int n_tokens) {
  return x + (i64)min(8 * blockIdx.x + threadIdx.x % 32 / 4, n_tokens - 1) * token_stride + blockIdx.y * head_stride;
}

// Every strip rounds the same inputs, so only the first counts them.
DEV bool counts(int strip, int n_tokens) { return strip == 0 && 8 * blockIdx.x + threadIdx.x % 32 / 4 < n_tokens; }

// Stores a C fragment, whose rows g and g + 8 are these outputs.
DEV void store(float* y, int n_tokens, int n_outputs, int upper, int lower, const float (&sums)[4]) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int token = 8 * blockIdx.x + threadIdx.x % 4 * 2 + i % 2, output = i < 2 ? upper : lower;
    if (token < n_tokens && output < n_outputs) y[((i64)token * gridDim.y + blockIdx.y) * n_outputs + output] = sums[i];
  }
}

// A strip is ROWS rows of tiles.
extern "C" __global__ void __launch_bounds__(32 * WARPS) multiply(PARAMETERS) {
  const Stack w = STACK(w);
  const int lane = threadIdx.x % 32, row = (blockIdx.z * WARPS + warp_index()) * ROWS;
  let_next_kernel_start();
  Format::prepare();
  if (row >= w.height) return;
  x = own_input(x, token_stride, head_stride, n_tokens);

  float sums[ROWS][1][4] = {};
  int n_large = 0;  // counted without a branch, which would keep the loads from overlapping
  NO_UNROLL for (int column = 0; column < w.width; column++) {
    Format tiles[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(w.tile<Format>(blockIdx.y, row + r, column), lane);
    wait_for_previous_kernel();
    multiply_tiles(tiles, [&](int, int j) {
      float v[8] = {};
      if (const int at = 256 * column + lane % 4 * 64 + 8 * j; at < n_inputs) load8(v, x + at);
      UNROLL for (int i = 0; i < 8; i++) n_large += fabsf(v[i]) > HALF_MAX;
      return make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
    }, sums);
  }
  if (n_large && counts(row, n_tokens)) atomicAdd(n_saturated, u64(n_large));
  UNROLL for (int r = 0; r < ROWS; r++)
    store(y, n_tokens, n_outputs, 16 * (row + r) + lane / 4, 16 * (row + r) + lane / 4 + 8, sums[r][0]);
}

// A strip is a column of tiles. The tensor cores transpose it exactly, by multiplying the identity by it.
extern "C" __global__ void __launch_bounds__(32 * WARPS) multiply_transposed(PARAMETERS) {
  const Stack w = STACK(w);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, column = blockIdx.z * WARPS + warp_index();
  const u32 diagonal = pack(g == 2 * t, g == 2 * t + 1);
  let_next_kernel_start();
  Format::prepare();
  if (column >= w.width) return;
  const float2* inputs = reinterpret_cast<const float2*>(own_input(x, token_stride, head_stride, n_tokens)) + t;

  float sums[8][2][4] = {};
  for_each_tile<Format>(w.tile<Format>(blockIdx.y, 0, column), w.width, w.height, [&](const auto& tile, int row) {
    wait_for_previous_kernel();
    const float2 low = inputs[8 * row], high = inputs[8 * row + 4];
    if (counts(column, n_tokens)) count_saturated(n_saturated, low.x, low.y, high.x, high.y);
    const Scales scales = tile[0].scales();
    UNROLL for (int j = 0; j < 8; j++) {
      u32 a[2][4];
      UNROLL for (int h = 0; h < 2; h++) {
        u32 pairs[4];
        tile[0].decode(scales, h, j, pairs);
        UNROLL for (int p = 0; p < 2; p++) {
          float turned[4] = {};
          mma(turned, diagonal, 0, 0, diagonal, pairs[2 * p], pairs[2 * p + 1]);
          a[p][2 * h] = pack(turned[0], turned[1]), a[p][2 * h + 1] = pack(turned[2], turned[3]);
        }
      }
      UNROLL for (int p = 0; p < 2; p++)
        mma(sums[j][p], a[p][0], a[p][1], a[p][2], a[p][3], pack(low.x, low.y), pack(high.x, high.y));
    }
  });
  UNROLL for (int j = 0; j < 8; j++) UNROLL for (int p = 0; p < 2; p++) {
    const int output = 256 * column + g / 2 * 64 + 8 * j + 4 * p + g % 2;
    store(y, n_tokens, n_outputs, output, output + 2, sums[j][p]);
  }
}
