#include "layers/quantization/gguf/tiles.cuh"

using Format = TYPES;

template <class F> DEV bool overflows(const F& record) {
  if constexpr (F::SHRINK > 1) return record.overflows();
  return false;
}

// Matrices of GGUF blocks [matrices, n_rows, row_bytes] -> their tiles, padded with zeros.
// Sets `overflow` if they cannot be shrunk.
// One warp a tile; grid (matrices x rows of tiles, columns of tiles).
extern "C" __global__ void __launch_bounds__(32)
    repack(const u8* blocks, int n_rows, int row_bytes, u8* tiles, int* overflow) {
  __shared__ __align__(16) u8 rows[16][Format::ROW_BYTES];
  const int lane = threadIdx.x, per_matrix = (n_rows + 15) / 16;
  const int first_row = blockIdx.x % per_matrix * 16, first_byte = blockIdx.y * Format::ROW_BYTES;
  blocks += ((i64)(blockIdx.x / per_matrix) * n_rows + first_row) * row_bytes + first_byte;
  wait_for_previous_kernel();

  for (int i = lane; i < Format::ROW_BYTES; i += 32)
    UNROLL for (int row = 0; row < 16; row++)
      rows[row][i] = first_row + row < n_rows && first_byte + i < row_bytes ? blocks[row * row_bytes + i] : 0;
  __syncwarp();

  Format record = {};
  NO_UNROLL for (int h = 0; h < 2; h++) record.pack(rows[lane / 4 + 8 * h], h, lane % 4);
  record.store(tiles + ((i64)blockIdx.x * gridDim.y + blockIdx.y) * Format::TILE_BYTES, lane);
  if (overflows(record)) *overflow = 1;
}
