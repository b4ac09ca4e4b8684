// The experts in decoding. Each pair of token and expert is worked out alone, so the batch cannot change its bits.
// Blocks that take the same rows of tiles are neighbours, so tokens that chose the same expert share its read in L2.
//
// Macros: GLU, USED, BIASED, SLICES (warps that share a row of gate or up tiles), TYPES. All activations are tiled.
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
// Grid (tokens * CHOICES, rows of tiles).
extern "C" __global__ void __launch_bounds__(64 * SLICES)
gate_up(STACK_PARAMETERS(gate), STACK_PARAMETERS(up), STACK_PARAMETERS(shared_gate), STACK_PARAMETERS(shared_up),
        const Choice* choices, OWNED_PARAMETERS, const u64* addresses, const u16* x,
        u16* hidden, u16* shared_hidden, u64* n_saturated, const float* gate_biases, const float* up_biases) {
  __shared__ float partial[2][SLICES][16];
  const int warp = warp_index(), is_up = warp / SLICES, token = blockIdx.x / CHOICES, nth = blockIdx.x % CHOICES;
  const bool routed = nth < USED;
  const Stack w = routed ? (is_up ? STACK(up) : STACK(gate)) : (is_up ? STACK(shared_up) : STACK(shared_gate));
  prepare_formats<TYPES>();
  wait_for_previous_kernel();
  let_next_kernel_start();  // in this order, so that `down` may read the choices and addresses as soon as it starts

  const int matrix = matrix_of(choices[blockIdx.x].expert, nth, OWNED, w), row = blockIdx.y;
  if (matrix < 0 || row >= w.height) return;
  const Stack own = w.relocated(routed && addresses ? addresses + is_up * n_owned : nullptr, matrix);
  multiply_row(own, matrix, row, warp % SLICES, SLICES, x, token, partial[is_up][warp % SLICES]);
  __syncthreads();
  if (threadIdx.x >= 16) return;
  float gate = 0, up = 0;
  UNROLL for (int s = 0; s < SLICES; s++) gate += partial[0][s][threadIdx.x], up += partial[1][s][threadIdx.x];
  if (BIASED && routed) {
    const int at = 16 * (matrix * w.height + row) + threadIdx.x;
    gate += gate_biases[at], up += up_biases[at];
  }
  const int columns = (w.height + 15) / 16 * 256, place = routed ? token * USED + nth : token;
  u16* target = routed ? hidden : shared_hidden;
  const float gated = GLU(gate, up) / GLU_HEADROOM;
  target[activation_index(columns, 1, place, 16 * row + threadIdx.x)] = to_half(gated);
  count_saturated(n_saturated, gated);
}

// The down projections, and their weighted sum in the order of the choices. A warp takes a choice.
// Grid (tokens, rows of tiles).
extern "C" __global__ void __launch_bounds__(32 * CHOICES)
down(STACK_PARAMETERS(down), STACK_PARAMETERS(shared_down), const Choice* choices, OWNED_PARAMETERS,
     const u64* addresses, const u16* hidden, const u16* shared_hidden, float* y, const float* biases) {
  __shared__ float partial[CHOICES][16], weights[CHOICES];
  const int nth = warp_index(), token = blockIdx.x, row = blockIdx.y;
  const bool routed = nth < USED;
  const Stack w = routed ? STACK(down) : STACK(shared_down);
  let_next_kernel_start();
  prepare_formats<TYPES>();

  const Choice* choice = choices + token * CHOICES + nth;
  const int matrix = matrix_of(__ldcg(&choice->expert), nth, OWNED, w);
  if (threadIdx.x % 32 == 0) weights[nth] = __ldcg(&choice->weight);
  const int place = routed ? token * USED + nth : token;
  const Stack own = w.relocated(routed && addresses ? addresses + 2 * n_owned : nullptr, matrix);
  multiply_row(own, matrix, row, 0, 1, routed ? hidden : shared_hidden, place, partial[nth]);
  if (BIASED && routed && matrix >= 0) {
    __syncwarp();
    const int lane = threadIdx.x % 32;
    if (lane < 16) partial[nth][lane] += biases[16 * (matrix * w.height + row) + lane] / GLU_HEADROOM;
  }
  wait_for_previous_kernel();
  __syncthreads();
  if (threadIdx.x >= 16) return;
  float sum = 0;
  UNROLL for (int s = 0; s < CHOICES; s++) sum = fmaf(weights[s], partial[s][threadIdx.x], sum);
  y[(token * gridDim.y + row) * 16 + threadIdx.x] = GLU_HEADROOM * sum;
}
