// x += pending, then y = rms(x) * weight, as floats or as a matmul's input. One block a row.
// With POST, x = (x + rms(pending) * post_weight) * *stream_scale, and without a weight there is no y.
// Macros: COLUMNS, THREADS, and perhaps POST.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PIECES = (COLUMNS + 8 * THREADS - 1) / (8 * THREADS);  // of eight columns, in each thread

// 1 / rms of the row whose squares the block's threads have summed. `sums` is shared, with a place for each warp.
DEV float inverse_rms(float sum, float eps, float* sums) {
  const int lane = threadIdx.x % 32;
  sum = warp_sum(sum);
  if (lane == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return rsqrtf(warp_sum(lane < THREADS / 32 ? sums[lane] : 0.f) / COLUMNS + eps);
}

#ifdef POST
#define POST_PARAMETERS const float *post_weight, float post_eps, const float *stream_scale,

DEV void add_normed(float* x, const float* delta, const float* weight, float eps, const float* stream_scale) {
  __shared__ float sums[THREADS / 32];
  float w[PIECES][8], v[PIECES][8], d[PIECES][8], sum = 0;
  const float factor = stream_scale ? *stream_scale : 1.f;
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column >= COLUMNS) continue;
    load8(w[p], weight + column), load8(v[p], x + column), load8(d[p], delta + column);
    sum += sum_of_squares(d[p]);
  }
  const float scale = inverse_rms(sum, eps, sums);
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column >= COLUMNS) continue;
    UNROLL for (int i = 0; i < 8; i++) v[p][i] = fmaf(scale * w[p][i], d[p][i], v[p][i]) * factor;
    save8(x + column, v[p]);
  }
}
#else
#define POST_PARAMETERS
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(float* x, int x_stride, const float* pending, POST_PARAMETERS const float* weight, float eps, float* floats,
         u16* y, int y_columns, int y_tiled, u64* n_saturated) {
  __shared__ float sums[THREADS / 32];
  const int row = blockIdx.x;
  float w[PIECES][8], v[PIECES][8], sum = 0;
  let_next_kernel_start();
  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
#ifdef POST
    if (!weight) continue;
#endif
    if (column < COLUMNS) load8(w[p], weight + column);
  }
  wait_for_previous_kernel();

  x += (i64)row * x_stride;
#ifdef POST
  add_normed(x, pending + row * COLUMNS, post_weight, post_eps, stream_scale);
  if (!weight) return;
  pending = nullptr;
#endif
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
  const float scale = inverse_rms(sum, eps, sums);

  UNROLL for (int p = 0; p < PIECES; p++) {
    const int column = 8 * (p * THREADS + threadIdx.x);
    if (column >= COLUMNS) continue;
    UNROLL for (int i = 0; i < 8; i++) v[p][i] *= scale * w[p][i];
    if (floats) save8(floats + row * COLUMNS + column, v[p]);
    else store8(y, y_columns, y_tiled, row, column, v[p], n_saturated);
  }
}
