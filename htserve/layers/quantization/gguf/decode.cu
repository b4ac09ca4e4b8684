// Tiles back into rows.
#include "layers/quantization/gguf/parts.cuh"

// `n_tiles` tiles of the parts, from row of tiles `first` on -> row-major fp16, times `factor`.
// One warp a tile, and four in a block.
extern "C" __global__ void __launch_bounds__(128)
    dequantize(PARTS_PARAMETERS, int width, int first, int n_tiles, float factor, uint4* out) {
  __shared__ uint4 turned[4][8][36];  // padded against bank conflicts
  const Part parts[] = PARTS;
  const int lane = threadIdx.x % 32, warp = warp_index(), tile = blockIdx.x * 4 + warp;
  const int row = tile / width, column = tile % width;
  const Strip<1> strip(parts, first + row, false);
  let_next_kernel_start();
  prepare_formats<TYPES>();

  with_format<TYPES>(strip.part.type, [&](auto record) {
    using Format = decltype(record);
    record.load(strip.template row<Format>(0, width) + column * Format::TILE_BYTES, lane);
    const Scales scales = record.scales();
    const u32 times = pack(factor, factor);
    wait_for_previous_kernel();
    if (tile >= n_tiles) return;
    UNROLL for (int h = 0; h < 2; h++) {
      UNROLL for (int j = 0; j < 8; j++) {
        u32 w[4];
        record.decode(scales, h, j, w);
        turned[warp][lane / 4][lane % 4 * 9 + j] =
            make_uint4(hmul(w[0], times), hmul(w[1], times), hmul(w[2], times), hmul(w[3], times));
      }
      __syncwarp();
      UNROLL for (int g = 0; g < 8; g++)
        out[((i64)(16 * row + 8 * h + g) * width + column) * 32 + lane] = turned[warp][g][lane + lane / 8];
      __syncwarp();
    }
  });
}

template <class Format, class...> struct First { using Type = Format; };

// The rows `ids - first_row` of a matrix of one part -> fp32 [ids, n_columns], with zeros for rows that it lacks.
// One warp a tile; grid (ids, columns of tiles).
extern "C" __global__ void __launch_bounds__(32)
    lookup(const u8* tiles, int n_rows, int n_columns, const int* ids, int first_row, float* out) {
  using Format = First<TYPES>::Type;
  __shared__ u32 pairs[128];
  const int lane = threadIdx.x;
  let_next_kernel_start();
  Format::prepare();
  wait_for_previous_kernel();

  const int row = ids[blockIdx.x] - first_row;
  const bool present = row >= 0 && row < n_rows;
  if (present) {
    Format record;
    record.load(tiles + ((i64)(row / 16) * gridDim.y + blockIdx.y) * Format::TILE_BYTES, lane);
    const Scales scales = record.scales();
    UNROLL for (int h = 0; h < 2; h++)
      if (lane / 4 + 8 * h == row % 16)
        UNROLL for (int j = 0; j < 8; j++) {
          u32 w[4];
          record.decode(scales, h, j, w);
          UNROLL for (int p = 0; p < 4; p++) pairs[lane % 4 * 32 + 4 * j + p] = w[p];
        }
  }
  __syncwarp();
  for (int i = lane, column = 256 * blockIdx.y + lane; i < 256 && column < n_columns; i += 32, column += 32)
    out[(i64)blockIdx.x * n_columns + column] = present ? to_float(pairs[i / 2] >> i % 2 * 16) : 0.f;
}
