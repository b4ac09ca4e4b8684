// Joins up to 32 splits of a partial: see paged_attention.py. A warp takes one head of one row.
// Grid (rows, heads / 4). Macros: VALUE_DIM.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PARTIAL = VALUE_DIM + 4, AT_ONCE = 8;

extern "C" __global__ void __launch_bounds__(128)
merge(const float* partial, i64 split_stride, int row_stride, int n_splits, int n_heads, float* merged,
      const float* gates, int gate_row_stride, int gate_head_stride, u16* y, int y_columns, int y_tiled) {
  const int lane = threadIdx.x % 32, row = blockIdx.x, head = blockIdx.y * 4 + threadIdx.x / 32;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (head >= n_heads) return;
  partial += (i64)row * row_stride + head * PARTIAL;
  if (merged) merged += ((i64)row * n_heads + head) * PARTIAL;

  const float own = lane < n_splits ? partial[lane * split_stride + VALUE_DIM] : -INF, peak = warp_max(own);
  const float weight = own > -INF ? exp2f(own - peak) : 0.f, total = warp_sum(weight);
  const int n_used = 32 - __clz(__ballot_sync(~0u, weight > 0));
  if (merged && lane == 0) merged[VALUE_DIM] = n_used ? peak + log2f(total) : -INF;

  UNROLL for (int first = 0; first < VALUE_DIM; first += 256) {
    const int column = first + 8 * lane;
    float sum[8] = {}, gate[8];
    if (gates && column < VALUE_DIM) load8(gate, gates + (i64)row * gate_row_stride + head * gate_head_stride + column);
    for (int split = 0; split < n_used; split += AT_ONCE) {
      float values[AT_ONCE][8] = {}, shares[AT_ONCE];
      UNROLL for (int s = 0; s < AT_ONCE; s++) {
        shares[s] = shfl(weight / total, split + s);
        if (shares[s] > 0 && column < VALUE_DIM) load8(values[s], partial + (split + s) * split_stride + column);
      }
      UNROLL for (int s = 0; s < AT_ONCE; s++) UNROLL for (int i = 0; i < 8; i++) sum[i] = fmaf(shares[s], values[s][i], sum[i]);
    }
    if (column >= VALUE_DIM) continue;
    if (gates) UNROLL for (int i = 0; i < 8; i++) sum[i] *= sigmoid(gate[i]);
    if (merged) save8(merged + column, sum);
    else store8(y, y_columns, y_tiled, row, head * VALUE_DIM + column, sum);
  }
}
