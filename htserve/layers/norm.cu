// x += pending, then y = rms(x) * weight, as floats or as a matmul's input. One block a row.
// Macros: COLUMNS, THREADS.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PIECES = (COLUMNS + 8 * THREADS - 1) / (8 * THREADS);  // of eight columns, in each thread

extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(float* x, int x_stride, const float* pending, const float* weight, float eps, float* floats, u16* y,
         int y_columns, int y_tiled, u64* n_saturated) {
  __shared__ float sums[THREADS / 32];
  const int row = blockIdx.x, lane = threadIdx.x % 32;
  float w[PIECES][8], v[PIECES][8], sum = 0;
  let_next_kernel_start();
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column < COLUMNS) load8(w[p], weight + column);
  }
  wait_for_previous_kernel();

  x += (i64)row * x_stride;
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column >= COLUMNS) continue;
    load8(v[p], x + column);
    if (pending) {
      float delta[8];
      load8(delta, pending + row * COLUMNS + column);
      UNROLL for (int i = 0; i < 8; i++) v[p][i] += delta[i];
      save8(x + column, v[p]);
    }
    sum += sum_of_squares(v[p]);
  }
  sum = warp_sum(sum);
  if (lane == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(lane < THREADS / 32 ? sums[lane] : 0.f) / COLUMNS + eps);

  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column >= COLUMNS) continue;
    UNROLL for (int i = 0; i < 8; i++) v[p][i] *= scale * w[p][i];
    if (floats) save8(floats + row * COLUMNS + column, v[p]);
    else store8(y, y_columns, y_tiled, row, column, v[p], n_saturated);
  }
}
