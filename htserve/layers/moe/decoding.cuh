// The arithmetic of the experts in decoding, which direct.cu and batched.cu share so that they give the same bits.
// A *pair* is a token's choice, numbered token * CHOICES + nth. All activations are tiled.
//
// Macros: GLU, USED, BIASED, TYPES; SLICES and DOWN_SLICES, the warps that share a row of tiles; SUMMED, the choices
// that `down` adds up, which leaves the shared expert out if there is none.
#pragma once
#include "layers/moe/choices.cuh"
#include "layers/quantization/gguf/product.cuh"
#include "layers/quantization/gguf/stack.cuh"

DEV bool is_routed(int pair) { return pair % CHOICES < USED; }

// Which matrix of its stack a pair's expert is, or -1 if this rank has nothing to do for it.
DEV int matrix_of(int pair, int expert, Owned owned, const Stack& shared) {
  return is_routed(pair) ? owned.place(expert) : shared.height ? expert : -1;
}

// A pair's row of `hidden`, or for the shared expert of `shared_hidden`.
DEV int hidden_row(int pair) { return is_routed(pair) ? pair - pair / CHOICES : pair / CHOICES; }

// The tiles first, first + step, ... of a row of tiles: one warp's chain of tensor-core steps, as in product.cuh. Its
// matrix is given last, by `of`, so that the rest can be worked out before a kernel's wait.
struct Slice {
  Stack w;
  const u64* addresses;  // of the stack's matrices, if they are offloaded
  int row, first, step, matrix;

  DEV Slice of(int matrix) const { return {w.relocated(addresses, matrix), nullptr, row, first, step, matrix}; }
  DEV bool is_empty() const { return matrix < 0 || row >= w.height || first >= w.width; }
  template <class Format> DEV const u8* start() const { return w.tile<Format>(matrix, row, first); }
};

#define GATE_UP_PARAMETERS                                                                                     \
  STACK_PARAMETERS(gate), STACK_PARAMETERS(up), STACK_PARAMETERS(shared_gate), STACK_PARAMETERS(shared_up),    \
      OWNED_PARAMETERS, const u64 *addresses, u16 *hidden, u16 *shared_hidden, u64 *n_saturated, const u16 *x, \
      SCALING_PARAMETERS, const float *gate_biases, const float *up_biases
#define GATE_UP                                                                                                 \
  GateUp{STACK(gate), STACK(up), STACK(shared_gate), STACK(shared_up), OWNED, addresses, hidden, shared_hidden, \
         n_saturated, gate_biases, up_biases}

// GLU(gate x, up x) / GLU_HEADROOM. A block's first SLICES warps take the gate's row of tiles, and the others up's.
struct GateUp {
  Stack gate, up, shared_gate, shared_up;
  Owned owned;
  const u64* addresses;
  u16 *hidden, *shared_hidden;
  u64* n_saturated;
  const float *gate_biases, *up_biases;

  DEV int matrix(int pair, int expert) const { return matrix_of(pair, expert, owned, shared_gate); }

  DEV Slice slice(bool routed, int row, int warp) const {
    const int is_up = warp / SLICES;
    const Stack w = routed ? (is_up ? Stack(up) : Stack(gate)) : (is_up ? Stack(shared_up) : Stack(shared_gate));
    return {w, routed && addresses ? addresses + is_up * owned.count : nullptr, row, warp % SLICES, SLICES};
  }

  // One value, from each warp's part(warp) of it. Columns past the matrix's rows are zeros, up to a whole tile's.
  template <class Part> DEV void store(int pair, int matrix, int column, float scale, Part part) const {
    const bool routed = is_routed(pair);
    const int n_rows = 16 * (routed ? gate.height : shared_gate.height), columns = (n_rows + 255) & ~255;
    if (column >= columns) return;
    float gate = 0, up = 0;
    UNROLL for (int s = 0; s < SLICES; s++) gate += part(s), up += part(SLICES + s);
    gate = __fmul_rn(scale, gate), up = __fmul_rn(scale, up);  // or one kernel might fuse these with the biases
    if (BIASED && routed && column < n_rows) {
      const int at = matrix * n_rows + column;
      gate += gate_biases[at], up += up_biases[at];
    }
    const float gated = column < n_rows ? GLU(gate, up) / GLU_HEADROOM : 0.f;
    (routed ? hidden : shared_hidden)[activation_index(columns, 1, hidden_row(pair), column)] = to_half(gated);
    count_saturated(n_saturated, gated);
  }
};

#define DOWN_PARAMETERS                                                                                             \
  STACK_PARAMETERS(down), STACK_PARAMETERS(shared_down), OWNED_PARAMETERS, const u64 *addresses, const u16 *hidden, \
      const u16 *shared_hidden, u64 *n_saturated, const float *biases, void *y, int y_columns, float *stream,       \
      int stream_stride, const float *norm, u64 *y_squares
#define DOWN                                                                                                        \
  Down{STACK(down), STACK(shared_down), OWNED, addresses, hidden, shared_hidden, n_saturated, biases, y, y_columns, \
       stream, stream_stride, norm, y_squares}

// The down projections, and their weighted sum in the order of the choices. The sum goes to `y` as fp32, or with a
// `stream` is added and normed, as in product.cuh.
struct Down {
  Stack down, shared_down;
  Owned owned;
  const u64* addresses;
  const u16 *hidden, *shared_hidden;
  u64* n_saturated;
  const float* biases;
  void* y;
  int y_columns;
  float* stream;
  int stream_stride;
  const float* norm;
  u64* y_squares;

  using Partial = float[DOWN_SLICES][16];  // a pair's products with one row of tiles

  DEV int matrix(int pair, int expert) const { return matrix_of(pair, expert, owned, shared_down); }

  DEV Slice slice(bool routed, int row, int nth) const {
    const u64* table = routed && addresses ? addresses + 2 * owned.count : nullptr;
    return {routed ? Stack(down) : Stack(shared_down), table, row, nth, DOWN_SLICES};
  }

  // A C fragment, from multiply(x, token) for the lanes' pairs. The first slice adds the bias.
  template <class Multiply> DEV float4 product(const Slice& slice, int pair, Multiply multiply) const {
    float upper = 0, lower = 0;
    if (BIASED && is_routed(pair) && slice.first == 0 && slice.matrix >= 0) {
      const float* bias = biases + 16 * (slice.matrix * down.height + slice.row) + threadIdx.x % 32 / 4;
      upper = bias[0], lower = bias[8];
    }
    const float4 sums = multiply(is_routed(pair) ? hidden : shared_hidden, hidden_row(pair));
    if (!BIASED) return sums;
    const auto add = [](float sum, float bias) { return fmaf(bias, 1 / GLU_HEADROOM, sum); };
    return make_float4(add(sums.x, upper), add(sums.y, upper), add(sums.z, lower), add(sums.w, lower));
  }

  // The stream's value and the norm's weight, which no kernel that may still run writes.
  DEV float2 preload(int token, int column) const {
    return stream ? make_float2(__ldcg(stream + token * stream_stride + column), norm[column]) : make_float2(0, 0);
  }

  // Each half of a warp takes a token, and stores its 16 values if it is `wanted`. `choices` hold matrices.
  DEV void store(int token, int column, bool wanted, float2 preloaded, const Choice* choices,
                 const Partial* partial) const {
    float sum = 0;
    UNROLL for (int nth = 0; nth < SUMMED; nth++)
      UNROLL for (int s = 0; s < DOWN_SLICES; s++) {
        const float part = partial[nth][s][column % 16];
        sum = fmaf(choices[nth].weight, choices[nth].expert < 0 ? 0.f : part, sum);
      }
    const float value = fmaf(GLU_HEADROOM, sum, preloaded.x), normed = preloaded.y / NORM_HEADROOM * value;
    if (!stream) {
      if (wanted) static_cast<float*>(y)[token * y_columns + column] = value;
      return;
    }
    const float squares = lanes_sum<16>(__fmul_rn(value, value));
    if (!wanted) return;
    if (column % 16 == 0) add_squares(y_squares + token, squares);
    stream[token * stream_stride + column] = value;
    static_cast<u16*>(y)[activation_index(y_columns, 1, token, column)] = to_half(normed);
    count_saturated(n_saturated, normed);
  }
};
