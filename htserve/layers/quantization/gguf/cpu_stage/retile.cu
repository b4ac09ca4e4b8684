#include "layers/quantization/gguf/tiles.cuh"

using Format = TYPES;

// Panels -> tiles, in place. It undoes `repack` of panels/matmul.cpp, and then packs as repack.cu does. A block of
// `block_bytes` is words of `word_bytes`, a power of two, and the 1 or 2 bytes left over, which lie at `odd_at`.
// One warp a tile.
extern "C" __global__ void __launch_bounds__(32) retile(u8* tiles, int block_bytes, int word_bytes, int odd_at) {
  __shared__ __align__(16) u8 rows[16][Format::ROW_BYTES];
  const int lane = threadIdx.x, n_odd = block_bytes % 4, first_word = odd_at ? 0 : n_odd;
  u8* tile = tiles + (i64)blockIdx.x * Format::TILE_BYTES;
  wait_for_previous_kernel();

  for (int i = lane; i < Format::ROW_BYTES; i += 32) {
    const int in_block = i % block_bytes;
    const bool is_odd = in_block >= odd_at && in_block < odd_at + n_odd;
    const int size = is_odd ? n_odd : word_bytes;
    const int in_field = is_odd ? in_block - odd_at : (in_block - first_word) & (word_bytes - 1);
    UNROLL for (int row = 0; row < 16; row++) rows[row][i] = tile[16 * (i - in_field) + size * row + in_field];
  }
  __syncwarp();

  Format record = {};
  NO_UNROLL for (int h = 0; h < 2; h++) record.pack(rows[lane / 4 + 8 * h], h, lane % 4);
  record.store(tile, lane);
}
