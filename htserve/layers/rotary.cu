// See rotary.py. A warp takes one head of one row: a query, a key or a value. Grid (nodes, sequences, heads / WARPS).
// Macros: PAIRS, INTERLEAVED, V_NORM, BIASED, and those of kv_cache.cuh and tree.cuh.
#include "layers/kv_cache.cuh"
#include "layers/tree.cuh"

constexpr int DIM = ROW_VALUES / 2, WARPS = 4;
constexpr int TURNS = (PAIRS + 31) / 32;  // the pairs that a lane turns

extern "C" __global__ void __launch_bounds__(32 * WARPS)
rotary(const SeqSpan* seqs, const int* rope_positions, const int* pair_positions, const float* q, const float* k,
       const float* v, const float* q_bias, const float* k_bias, const float* v_bias, int row_stride, int q_head_stride,
       int n_heads, int n_kv_heads, const float* q_norm, const float* k_norm, float eps, const float* frequencies,
       float magnitude, float temperature_scale, int temperature_length, u8* pages, i64 page_bytes,
       const int* page_tables, int table_stride, u8* fresh, u16* queries) {
  __shared__ float staged[WARPS][DIM];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, head = blockIdx.z * WARPS + warp;
  const bool is_query = head < n_heads, is_value = head >= n_heads + n_kv_heads;
  const int kv_head = head - n_heads - is_value * n_kv_heads;
  let_next_kernel_start();
  const SeqSpan seq = seqs[blockIdx.y];
  const Node node(seq, blockIdx.y, blockIdx.x);
  const int row = node.row, position = seq.position + node.level;
  const bool needed = node.level < seq.n_live && kv_head < n_kv_heads && (is_query || is_cached(position));
  const int page = RING ? seq.slot : needed ? page_tables[seq.req_index * table_stride + position / PAGE_TOKENS] : 0;
  const int rope_position = needed ? rope_positions[row] : 0;
  const float* weight = is_value ? nullptr : is_query ? q_norm : k_norm;
  float weights[DIM / 32], biases[DIM / 32], sines[TURNS], cosines[TURNS];
  if (weight) UNROLL for (int i = 0; i < DIM / 32; i++) weights[i] = weight[32 * i + lane];
  if (BIASED && needed) {
    const float* bias = is_query ? q_bias + head * DIM : (is_value ? v_bias : k_bias) + kv_head * DIM;
    UNROLL for (int i = 0; i < DIM / 32; i++) biases[i] = bias[32 * i + lane];
  }
  UNROLL for (int i = 0; i < TURNS; i++) {
    const int pair = (32 * i + lane) % PAIRS;
    const int turn = pair_positions && needed ? pair_positions[row * PAIRS + pair] : rope_position;
    sincosf(turn * frequencies[pair], &sines[i], &cosines[i]);
  }
  const float temperature = 1 + temperature_scale * logf(1 + rope_position / temperature_length);
  wait_for_previous_kernel();
  if (!needed) return;

  const float* source = is_query ? q + head * q_head_stride : (is_value ? v : k) + kv_head * DIM;
  float x[DIM / 32], sum = 0;
  UNROLL for (int i = 0; i < DIM / 32; i++) {
    x[i] = source[(i64)row * row_stride + 32 * i + lane];
    if (BIASED) x[i] += biases[i];
    sum += x[i] * x[i];
  }

  if (!is_value) {
    if (weight) {
      const float scale = rsqrtf(warp_sum(sum) / DIM + eps);
      UNROLL for (int i = 0; i < DIM / 32; i++) x[i] *= scale * weights[i];
    }
    UNROLL for (int i = 0; i < DIM / 32; i++) staged[warp][32 * i + lane] = x[i];
    __syncwarp();
    UNROLL for (int i = 0, pair = lane; i < TURNS && pair < PAIRS; i++, pair += 32) {
      float& a = staged[warp][INTERLEAVED ? 2 * pair : pair];
      float& b = staged[warp][INTERLEAVED ? 2 * pair + 1 : pair + PAIRS];
      const float turned = a * cosines[i] - b * sines[i];
      b = (a * sines[i] + b * cosines[i]) * magnitude;
      a = turned * magnitude;
    }
    __syncwarp();
    UNROLL for (int i = 0; i < DIM / 32; i++) x[i] = staged[warp][32 * i + lane];
  } else if (V_NORM) {
    const float scale = rsqrtf(warp_sum(sum) / DIM + eps);
    UNROLL for (int i = 0; i < DIM / 32; i++) x[i] *= scale;
  }

  if (is_query) {
    UNROLL for (int i = 0; i < DIM / 32; i++)
      queries[((i64)row * n_heads + head) * DIM + 32 * i + lane] = to_half(temperature * in_cache_basis(x[i]));
  } else {
    const bool lies_apart = LEAVES ? node.is_leaf : RING && fresh;
    u8* cached = lies_apart ? fresh + fresh_offset(row, n_kv_heads, kv_head)
                            : pages + row_offset(page_bytes, page, kv_head, n_cached(position));
    UNROLL for (int i = 0; i < DIM / 32; i++) store_block(cached, is_value * DIM + 32 * i, x[i]);
  }
}
