// x += pending, then y = rms(x) * weight, as floats or as a matmul's input. One block a row.
// With POST, x = (x + rms(pending) * post_weight) * *stream_scale, and without a weight there is no y.
// Macros: COLUMNS, THREADS, and perhaps POST.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PIECES = (COLUMNS + 8 * THREADS - 1) / (8 * THREADS);  // of eight columns, in each thread
using Share = float[PIECES][8];                                      // a thread's, of a row

// Calls body(p, column) for each of a thread's pieces.
template <class Body> DEV void for_pieces(Body body) {
  UNROLL for (int p = 0; p < PIECES; p++)
    if (const int column = 8 * (p * THREADS + threadIdx.x); column < COLUMNS) body(p, column);
}

DEV void load(Share& share, const float* row) {
  for_pieces([&](int p, int column) { load8(share[p], row + column); });
}

// `sums` is shared, with a place for each warp.
DEV float inverse_rms(const Share& row, float eps, float* sums) {
  const int lane = threadIdx.x % 32;
  float sum = 0;
  for_pieces([&](int p, int) { sum += sum_of_squares(row[p]); });
  sum = warp_sum(sum);
  if (lane == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return rsqrtf(warp_sum(lane < THREADS / 32 ? sums[lane] : 0.f) / COLUMNS + eps);
}

#ifdef POST
#define POST_PARAMETERS const float *post_weight, float post_eps, const float *stream_scale,
#else
#define POST_PARAMETERS
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(float* x, int x_stride, const float* pending, POST_PARAMETERS const float* weight, float eps, float* floats,
         u16* y, int y_columns, int y_tiled, u64* n_saturated) {
  __shared__ float sums[2][THREADS / 32];
  const int row = blockIdx.x;
  Share w, v, delta;
  let_next_kernel_start();
  if (weight) load(w, weight);
#ifdef POST
  Share post;
  load(post, post_weight);
  const float factor = stream_scale ? *stream_scale : 1.f;
#endif
  wait_for_previous_kernel();

  x += (i64)row * x_stride;
  load(v, x);
  if (pending) {
    load(delta, pending + row * COLUMNS);
#ifdef POST
    const float scale = inverse_rms(delta, post_eps, sums[1]);
    const auto added = [&](int p, int i) { return fmaf(scale * post[p][i], delta[p][i], v[p][i]) * factor; };
#else
    const auto added = [&](int p, int i) { return v[p][i] + delta[p][i]; };
#endif
    for_pieces([&](int p, int column) {
      UNROLL for (int i = 0; i < 8; i++) v[p][i] = added(p, i);
      save8(x + column, v[p]);
    });
  }
  if (!weight) return;

  const float scale = inverse_rms(v, eps, sums[0]);
  for_pieces([&](int p, int column) {
    UNROLL for (int i = 0; i < 8; i++) v[p][i] *= scale * w[p][i];
    if (floats) save8(floats + row * COLUMNS + column, v[p]);
    else store8(y, y_columns, y_tiled, row, column, v[p], n_saturated);
  });
}
