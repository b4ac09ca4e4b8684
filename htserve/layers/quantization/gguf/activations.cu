#include "layers/quantization/gguf/activations.cuh"

// Stores fp32 rows of any length and alignment. A thread takes 8 columns; grid (tokens, columns / 1024).
extern "C" __global__ void __launch_bounds__(128)
    arrange(const float* rows, int row_stride, int n_columns, u16* x, int x_columns, int x_tiled, u64* n_saturated) {
  const int token = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= x_columns) return;
  float v[8];
  UNROLL for (int i = 0; i < 8; i++) v[i] = column + i < n_columns ? rows[(i64)token * row_stride + column + i] : 0.f;
  store8(x, x_columns, x_tiled, token, column, v, n_saturated);
}
