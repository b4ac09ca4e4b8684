// Moves a chunk's last rows into the ring: see kv_ring.py. A block takes one row, counted back from the last.
// Grid (width, but at most the ring's tokens; sequences). Macros: those of kv_cache.cuh.
#include "layers/kv_cache.cuh"

constexpr int ROW_PIECES = ROW_BYTES / sizeof(uint4);

extern "C" __global__ void enter_ring(const SeqSpan* seqs, const u8* fresh, int n_kv_heads, u8* slots, i64 slot_bytes) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const SeqSpan seq = seqs[blockIdx.y];
  const int row = seq.n_live - 1 - (int)blockIdx.x;
  if (row < 0) return;
  for (int i = threadIdx.x; i < n_kv_heads * ROW_PIECES; i += blockDim.x) {
    const int kv_head = i / ROW_PIECES, piece = i % ROW_PIECES;
    reinterpret_cast<uint4*>(slots + row_offset(slot_bytes, seq.slot, kv_head, seq.position + row))[piece] =
        reinterpret_cast<const uint4*>(fresh + fresh_offset(seq.first_row + row, n_kv_heads, kv_head))[piece];
  }
}
