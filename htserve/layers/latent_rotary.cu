// See latent_rotary.py. A warp takes one row's query head or, after the heads, its cached row.
// Grid (nodes, sequences, (heads + 1) / WARPS). Macros: ROPE_DIM, and those of kv_cache.cuh and tree.cuh.
#include "layers/kv_cache.cuh"
#include "layers/tree.cuh"

constexpr int RANK = ROW_VALUES - ROPE_DIM, WARPS = 4;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
latent_rotary(const SeqSpan* seqs, const int* rope_positions, const float* q_latent, int latent_row_stride,
              int latent_head_stride, const float* q_rope, int rope_row_stride, int rope_head_stride, int n_heads,
              const float* kv, int kv_stride, const float* norm, float eps, const float* frequencies, float magnitude,
              u8* pages, i64 page_bytes, const int* page_tables, int table_stride,
              u16* queries IN_TREES(, u8* leaves)) {
  const int lane = threadIdx.x % 32, head = blockIdx.z * WARPS + threadIdx.x / 32;
  const bool is_query = head < n_heads;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const SeqSpan seq = seqs[blockIdx.y];
  const Node node(seq, blockIdx.y, blockIdx.x);
  const i64 row = (u32)node.row;
  const int position = seq.position + node.level;
  if (node.level >= seq.n_live || head > n_heads || !(is_query || is_cached(position))) return;

  kv += row * kv_stride;
  const float* latent = is_query ? q_latent + row * latent_row_stride + head * latent_head_stride : kv;
  const float* rope = is_query ? q_rope + row * rope_row_stride + head * rope_head_stride : kv + RANK;
  float x[ROW_VALUES / 32], sum = 0;
  UNROLL for (int i = 0; i < RANK / 32; i++) {
    const float value = x[ROPE_DIM / 32 + i] = latent[32 * i + lane];
    sum += value * value;
  }
  UNROLL for (int i = 0; i < ROPE_DIM / 32; i++) {
    const float own = rope[32 * i + lane], partner = shfl_xor(own, 1);
    float sine, cosine;
    sincosf(rope_positions[row] * frequencies[16 * i + lane / 2], &sine, &cosine);
    x[i] = (own * cosine + (lane % 2 ? partner : -partner) * sine) * magnitude;
  }

  if (is_query) {
    queries += (row * n_heads + head) * ROW_VALUES;
    UNROLL for (int i = 0; i < ROW_VALUES / 32; i++) queries[32 * i + lane] = to_half(in_cache_basis(x[i]));
    return;
  }
  const float scale = rsqrtf(warp_sum(sum) / RANK + eps);
  UNROLL for (int i = 0; i < RANK / 32; i++) x[ROPE_DIM / 32 + i] *= scale * norm[32 * i + lane];
  const int page = page_tables[seq.req_index * table_stride + position / PAGE_TOKENS];
  u8* cached = pages + row_offset(page_bytes, page, 0, n_cached(position));
  IN_TREES(if (node.is_leaf) cached = leaves + fresh_offset(row, 1, 0);)
  UNROLL for (int i = 0; i < ROW_VALUES / 32; i++) store_block(cached, 32 * i, x[i]);
}
