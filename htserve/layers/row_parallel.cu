// stream += the sum of x over the ranks + bias, then y = rms(stream) * weight, left unfinished as a product's epilogue
// leaves it: see TiledLinear.add_and_norm.
#include "distributed/row_sums.cuh"
#include "layers/quantization/gguf/activations.cuh"

extern "C" __global__ void sum_and_norm(ROWS_PARAMETERS, const float* bias, float* stream, int stream_stride,
                                        const float* weight, u16* y, int y_columns, int y_tiled, u64* y_squares,
                                        u64* n_saturated) {
  Pairs before = {}, weights = {}, biases = {};
  const auto prepare = [&](const Piece& piece) {
    piece.load(before, stream + piece.row * stream_stride);
    piece.load(weights, weight);
    if (bias) piece.load(biases, bias);
  };
  ROWS.sum(prepare, [&](const Piece& piece, const Pairs& sums) {
    float squares = 0;
    piece.for_pairs([&](int p, int column) {
      const float2 v = make_float2(before[p].x + (sums[p].x + biases[p].x), before[p].y + (sums[p].y + biases[p].y));
      *reinterpret_cast<float2*>(stream + piece.row * stream_stride + column) = v;
      squares = fmaf(v.x, v.x, fmaf(v.y, v.y, squares));
      const float low = weights[p].x / NORM_HEADROOM * v.x, high = weights[p].y / NORM_HEADROOM * v.y;
      *reinterpret_cast<u32*>(y + activation_index(y_columns, y_tiled, piece.row, column)) = pack(low, high);
      count_saturated(n_saturated, low, high);
    });
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) add_squares(y_squares + piece.row, squares);
  });
}
