// Joins up to 32 splits of a partial: see paged_attention.py. A block takes one head of one row, and a thread two of
// its columns, so that the loads of all splits overlap. Grid (rows, heads). Macros: VALUE_DIM, THREADS, SINKS.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PARTIAL = VALUE_DIM + 4, MAX_SPLITS = 32, BATCH = 8;
constexpr float LN_2 = 0.6931471805599453f;

extern "C" __global__ void __launch_bounds__(THREADS)
merge(const float* partial, i64 split_stride, int row_stride, int n_splits, float* merged, const float* sinks,
      const float* gates, int gate_row_stride, int gate_head_stride, u16* y, int y_columns, int y_tiled) {
  const int lane = threadIdx.x % 32, row = blockIdx.x, head = blockIdx.y, column = 2 * threadIdx.x % VALUE_DIM;
  const auto pair = [&](const float* values) { return *reinterpret_cast<const float2*>(values + column); };
  let_next_kernel_start();
  wait_for_previous_kernel();
  partial += (i64)row * row_stride + head * PARTIAL;

  const float2 gate = gates ? pair(gates + (i64)row * gate_row_stride + head * gate_head_stride) : float2{};
  float2 values[MAX_SPLITS], sum = {};
  // The first few are asked for before it is known which are used, which saves a short context a trip to L2.
  UNROLL for (int s = 0; s < BATCH; s++) if (s < n_splits) values[s] = pair(partial + s * split_stride);
  const float own = lane < n_splits ? partial[lane * split_stride + VALUE_DIM] : -INF, peak = warp_max(own);
  const float weight = own > -INF ? exp2f(own - peak) : 0.f, total = warp_sum(weight);
  const u32 used = __ballot_sync(~0u, weight > 0);

  UNROLL for (int first = 0; first < MAX_SPLITS && used >> first; first += BATCH)
    UNROLL for (int s = first; s < first + BATCH; s++)
      values[s] = !(used >> s & 1) ? float2{} : s < BATCH ? values[s] : pair(partial + s * split_stride);
  UNROLL for (int first = 0; first < MAX_SPLITS && used >> first; first += BATCH)
    UNROLL for (int s = first; s < first + BATCH; s++) {
      const float share = shfl(weight / total, s);
      sum = make_float2(fmaf(share, values[s].x, sum.x), fmaf(share, values[s].y, sum.y));
    }
  if (2 * threadIdx.x >= VALUE_DIM) return;

  if (SINKS && sinks) {
    const float share = used ? sigmoid(peak * LN_2 + logf(total) - sinks[head]) : 0.f;
    sum.x *= share, sum.y *= share;
  }
  if (gates) sum.x *= sigmoid(gate.x), sum.y *= sigmoid(gate.y);
  if (merged) {
    merged += ((i64)row * gridDim.y + head) * PARTIAL;
    *reinterpret_cast<float2*>(merged + column) = sum;
    if (column == 0) merged[VALUE_DIM] = used ? peak + log2f(total) : -INF;
  } else {
    *reinterpret_cast<u32*>(y + activation_index(y_columns, y_tiled, row, head * VALUE_DIM + column)) =
        pack(sum.x, sum.y);
  }
}
