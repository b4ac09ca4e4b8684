// The experts in decoding. Each pair of token and expert is worked out alone, so the batch cannot change its bits.
// Blocks that take the same rows of tiles are neighbours, so tokens that chose the same expert share its read in L2.
//
// Macros: GLU, USED, BIASED, TYPES; SLICES and DOWN_SLICES, the warps that share a row of tiles; DOWN_WARPS, which
// leaves the shared expert out if there is none. All activations are tiled.
#include "layers/moe/choices.cuh"
#include "layers/quantization/gguf/product.cuh"
#include "layers/quantization/gguf/stack.cuh"

// A warp multiplies one token by columns of tiles first, first + step, ... of one row of tiles, into 16 sums.
DEV void multiply_row(const Stack& w, int matrix, int row, int first, int step, const u16* x, int token, float* out) {
  const int lane = threadIdx.x % 32;
  const uint4* words = reinterpret_cast<const uint4*>(x + activation_index(256 * w.width, 1, token, lane % 4 * 64));
  float sums[1][1][4] = {};
  with_format<TYPES>(w.type, [&](auto format) {
    using Format = decltype(format);
    const int count = matrix < 0 ? 0 : (w.width - first + step - 1) / step;
    for_each_tile<Format>(w.tile<Format>(matrix, row, first), step, count, [&](const auto& tile, int i) {
      wait_for_previous_kernel();
      multiply_tiles<Sums::SHRUNK>(tile, [&](int, int j) { return words[256 * (first + i * step) + 32 * j]; }, sums);
    });
    unshrink<Format>(sums);
  });
  if (lane % 4 == 0) out[lane / 4] = sums[0][0][0], out[lane / 4 + 8] = sums[0][0][2];
}

// Which matrix of its stack a token's nth choice is, or -1 if this rank has nothing to do for it.
DEV int matrix_of(int expert, int nth, Owned owned, const Stack& w) {
  return nth < USED ? owned.place(expert) : w.height ? expert : -1;
}

// GLU(gate x, up x) / GLU_HEADROOM, to row token * USED + nth of `hidden`, or to the token's row of `shared_hidden`.
// Grid (tokens * CHOICES, rows of tiles), with rows that zero the padding up to a whole column of tiles.
extern "C" __global__ void __launch_bounds__(64 * SLICES)
gate_up(STACK_PARAMETERS(gate), STACK_PARAMETERS(up), STACK_PARAMETERS(shared_gate), STACK_PARAMETERS(shared_up),
        const Choice* choices, OWNED_PARAMETERS, const u64* addresses, const u16* x, SCALING_PARAMETERS,
        u16* hidden, u16* shared_hidden, u64* n_saturated, const float* gate_biases, const float* up_biases) {
  __shared__ float partial[2][SLICES][16];
  const int warp = warp_index(), is_up = warp / SLICES, token = blockIdx.x / CHOICES, nth = blockIdx.x % CHOICES;
  const bool routed = nth < USED;
  const Stack w = routed ? (is_up ? STACK(up) : STACK(gate)) : (is_up ? STACK(shared_up) : STACK(shared_gate));
  prepare_formats<TYPES>();
  wait_for_previous_kernel();
  let_next_kernel_start();  // in this order, so that `down` may read the choices and addresses as soon as it starts

  const int matrix = matrix_of(choices[blockIdx.x].expert, nth, OWNED, w), row = blockIdx.y;
  const float scale = SCALING.of(token);
  const int columns = (w.height + 15) / 16 * 256, place = routed ? token * USED + nth : token;
  if (matrix < 0 || 16 * row >= columns) return;
  u16* target = (routed ? hidden : shared_hidden) + activation_index(columns, 1, place, 16 * row + threadIdx.x % 16);
  if (row >= w.height) {
    if (threadIdx.x < 16) *target = 0;
    return;
  }
  const Stack own = w.relocated(routed && addresses ? addresses + is_up * n_owned : nullptr, matrix);
  multiply_row(own, matrix, row, warp % SLICES, SLICES, x, token, partial[is_up][warp % SLICES]);
  __syncthreads();
  if (threadIdx.x >= 16) return;
  float gate = 0, up = 0;
  UNROLL for (int s = 0; s < SLICES; s++) gate += partial[0][s][threadIdx.x], up += partial[1][s][threadIdx.x];
  gate *= scale, up *= scale;
  if (BIASED && routed) {
    const int at = 16 * (matrix * w.height + row) + threadIdx.x;
    gate += gate_biases[at], up += up_biases[at];
  }
  const float gated = GLU(gate, up) / GLU_HEADROOM;
  *target = to_half(gated);
  count_saturated(n_saturated, gated);
}

// The down projections, and their weighted sum in the order of the choices. DOWN_SLICES warps take a choice. The sum
// goes to `y` as fp32, or with a `stream` is added and normed, as in product.cuh. Grid (tokens, rows of tiles).
extern "C" __global__ void __launch_bounds__(32 * DOWN_WARPS)
down(STACK_PARAMETERS(down), STACK_PARAMETERS(shared_down), const Choice* choices, OWNED_PARAMETERS,
     const u64* addresses, const u16* hidden, const u16* shared_hidden, const float* biases, void* y, int y_columns,
     float* stream, int stream_stride, const float* norm, u64* y_squares, u64* n_saturated) {
  __shared__ float partial[DOWN_WARPS][16], weights[DOWN_WARPS];
  const int warp = warp_index(), nth = warp / DOWN_SLICES, slice = warp % DOWN_SLICES, lane = threadIdx.x % 32;
  const int token = blockIdx.x, row = blockIdx.y, column = 16 * row + lane % 16;
  const bool routed = nth < USED;
  const Stack w = routed ? STACK(down) : STACK(shared_down);
  let_next_kernel_start();
  prepare_formats<TYPES>();

  const Choice* choice = choices + token * CHOICES + nth;
  const int matrix = matrix_of(__ldcg(&choice->expert), nth, OWNED, w);
  if (lane == 0) weights[warp] = __ldcg(&choice->weight);
  float before = 0, gain = 0;
  if (stream && warp == 0) before = __ldcg(stream + token * stream_stride + column), gain = norm[column];
  const bool biased = BIASED && routed && matrix >= 0 && slice == 0 && lane < 16;
  const float bias = biased ? biases[16 * matrix * w.height + column] : 0.f;
  const int place = routed ? token * USED + nth : token;
  const Stack own = w.relocated(routed && addresses ? addresses + 2 * n_owned : nullptr, matrix);
  multiply_row(own, matrix, row, slice, DOWN_SLICES, routed ? hidden : shared_hidden, place, partial[warp]);
  if (BIASED) __syncwarp();
  if (biased) partial[warp][lane] += bias / GLU_HEADROOM;
  wait_for_previous_kernel();
  __syncthreads();
  if (warp) return;

  float sum = 0;
  UNROLL for (int s = 0; s < DOWN_WARPS; s++) sum = fmaf(weights[s], partial[s][lane % 16], sum);
  const float value = before + GLU_HEADROOM * sum;
  if (!stream) {
    if (lane < 16) static_cast<float*>(y)[token * y_columns + column] = value;
    return;
  }
  const float squares = warp_sum(lane < 16 ? value * value : 0.f), normed = gain / NORM_HEADROOM * value;
  if (lane >= 16) return;
  if (lane == 0) add_squares(y_squares + token, squares);
  stream[token * stream_stride + column] = value;
  static_cast<u16*>(y)[activation_index(y_columns, 1, token, column)] = to_half(normed);
  count_saturated(n_saturated, normed);
}
