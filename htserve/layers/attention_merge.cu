// Joins up to 32 splits of a partial: see paged_attention.py. A block takes one head of one row, and a thread two of
// its columns. Grid (rows, heads). Macros: VALUE_DIM, THREADS, SINKS, and DEPTH: how many splits' loads overlap, which
// changes no bit.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int PARTIAL = VALUE_DIM + 4, MAX_SPLITS = 32, BATCH = DEPTH < 8 ? DEPTH : 8, USUAL_TILE = 32;
constexpr float LN_2 = 0.6931471805599453f;

extern "C" __global__ void __launch_bounds__(THREADS)
merge(const float* partial, i64 split_stride, int row_stride, int n_splits, const int* positions, float* merged,
      const float* sinks, const float* gates, int gate_row_stride, int gate_head_stride, u16* y, int y_columns,
      int y_tiled) {
  const int lane = threadIdx.x % 32, row = blockIdx.x, head = blockIdx.y, column = 2 * threadIdx.x % VALUE_DIM;
  const auto pair = [&](const float* values) { return *reinterpret_cast<const float2*>(values + column); };
  let_next_kernel_start();
  // The splits that a row's position suggests are asked for before it is known which are used, which saves a trip to
  // L2. Asking for an unused one could cost a trip to memory. A wrong guess changes no result.
  const int guess = DEPTH > 1 && positions ? int((u32)positions[row] / USUAL_TILE) + 1 : BATCH;
  const int n_likely = min(guess, min(n_splits, DEPTH));
  wait_for_previous_kernel();
  partial += (i64)row * row_stride + head * PARTIAL;

  if (gates) gates += (i64)row * gate_row_stride + head * gate_head_stride, prefetch_l1(gates + column);
  const float own = lane < n_splits ? partial[lane * split_stride + VALUE_DIM] : -INF;
  float2 values[DEPTH], sum = {};
  UNROLL for (int first = 0; first < DEPTH; first += BATCH)
    if (first < n_likely)
      UNROLL for (int s = first; s < first + BATCH; s++) if (s < n_likely) values[s] = pair(partial + s * split_stride);
  const float peak = warp_max(own), weight = own > -INF ? exp2f(own - peak) : 0.f, total = warp_sum(weight);
  const u32 used = __ballot_sync(~0u, weight > 0);

  NO_UNROLL for (int start = 0; start < MAX_SPLITS && used >> start; start += DEPTH) {
    const u32 left = used >> start;
    const int n_loaded = start ? 0 : n_likely;
    if ((u64)left >> n_loaded)
      UNROLL for (int s = 0; s < DEPTH; s++)
        if (s >= n_loaded && left >> s & 1) values[s] = pair(partial + (start + s) * split_stride);
    UNROLL for (int first = 0; first < DEPTH && left >> first; first += BATCH)
      UNROLL for (int s = first; s < first + BATCH; s++) {
        const float share = shfl(weight / total, start + s);
        if (left >> s & 1) sum = multiply_add(share, values[s], sum);
      }
  }
  if (2 * threadIdx.x >= VALUE_DIM) return;

  if (SINKS && sinks) {
    const float share = used ? sigmoid(peak * LN_2 + logf(total) - sinks[head]) : 0.f;
    sum.x *= share, sum.y *= share;
  }
  if (gates) {
    const float2 gate = pair(gates);
    sum.x *= sigmoid(gate.x), sum.y *= sigmoid(gate.y);
  }
  if (merged) {
    merged += ((i64)row * gridDim.y + head) * PARTIAL;
    *reinterpret_cast<float2*>(merged + column) = sum;
    if (column == 0) merged[VALUE_DIM] = used ? peak + log2f(total) : -INF;
  } else {
    *reinterpret_cast<u32*>(y + activation_index(y_columns, y_tiled, row, head * VALUE_DIM + column)) =
        pack(sum.x, sum.y);
  }
}
