// The experts' products in prefill, straight from their tiles. A block multiplies one job's pairs by some rows of its
// expert. Its warps go through the columns together, and read the pairs' activations from one copy in shared memory.
//
// WARPS      warps in a block; when GATED, the first half take gate rows and the second the same rows of up
// ROWS       rows of tiles in a warp        JOB_PAIRS  a multiple of 16        REGISTERS  a thread's budget
// BIASED     each matrix has a bias for each of its rows
#include "layers/floats.cuh"
#include "layers/moe/jobs.cuh"
#include "layers/quantization/gguf/product.cuh"
#include "layers/quantization/gguf/stack.cuh"

constexpr int PART_WARPS = GATED ? WARPS / 2 : WARPS, PART_ROWS = 16 * ROWS * PART_WARPS;
constexpr int STAGE = 32 * JOB_PAIRS;         // one column of tiles' worth of activations, in 16-byte words
constexpr int PITCH = 16 * ROWS * WARPS + 4;  // of the sums, which take the two stages' place at the end

// Where a stage keeps a pair's word 8 t + j. Both the copies, by j, and the reads, by pair and t, meet every bank.
DEV int swizzled(int pair, int t, int j) { return 32 * pair + 8 * t + (j ^ t ^ pair % 2 * 4); }

struct Inputs {
  const u16* x;
  int tiled, count;
  const int* starts;  // of each pair's row in x

  DEV void request(int column, int width) const {
    const int lane = threadIdx.x % 32;
    const u16* from = x + activation_index(256 * width, tiled, 0, 256 * column + 8 * lane);
    uint4* stage = dynamic_shared<uint4>() + column % 2 * STAGE;
    for (int pair = threadIdx.x / 32; pair < count; pair += WARPS)
      copy_async16(stage + swizzled(pair, lane / 8, lane % 8), from + starts[pair], true);
    commit_copies();
  }
};

// Leaves the sums of the first 8 GROUPS pairs in shared memory. Those beyond the job's count are junk.
template <class Format, int GROUPS>
DEV void multiply_strip(const Stack& w, int matrix, int first_row, const Inputs& inputs) {
  const int lane = threadIdx.x % 32;
  Format tiles[ROWS];
  const auto address = [&](int r, int column) {
    return w.tile<Format>(matrix, min(first_row + r, w.height - 1), column);
  };
  float sums[ROWS][GROUPS][4] = {};
  inputs.request(0, w.width);
  NO_UNROLL for (int column = 0; column < w.width; column++) {
    UNROLL for (int r = 0; r < ROWS; r++) tiles[r].load(address(r, column), lane);
    wait_copies<0>();
    sync_from_any_path();
    if (column + 1 < w.width) {
      inputs.request(column + 1, w.width);
      UNROLL for (int r = 0; r < ROWS; r++)
        for (int at = 128 * lane; at < Format::TILE_BYTES; at += 4096) prefetch_l2(address(r, column + 1) + at);
    }
    const uint4* stage = dynamic_shared<uint4>() + column % 2 * STAGE;
    const auto x = [&](int m, int j) { return stage[256 * m + swizzled(lane / 4, lane % 4, j)]; };
    multiply_tiles<Sums::SHRUNK>(tiles, x, sums);
  }
  unshrink<Format>(sums);

  sync_from_any_path();
  float* own = dynamic_shared<float>() + lane % 4 * 2 * PITCH + threadIdx.x / 32 * 16 * ROWS + lane / 4;
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < GROUPS; m++) UNROLL for (int i = 0; i < 4; i++)
    own[(8 * m + i % 2) * PITCH + 16 * r + i / 2 * 8] = sums[r][m][i];
}

// GATED: tokens of x -> GLU(first x, second x) / GLU_HEADROOM. Otherwise: pairs of x -> first x, as much too small.
// y is row-major fp16 [pairs, y_columns]. Grid (jobs * blocks of rows).
extern "C" __global__ void __maxnreg__(REGISTERS)
grouped(STACK_PARAMETERS(first), STACK_PARAMETERS(second), const u64* first_addresses, const u64* second_addresses,
        const Job* jobs, const int* order, const u16* x, int x_columns, int x_tiled, SCALING_PARAMETERS, u16* y,
        int y_columns, u64* n_saturated, const float* first_biases, const float* second_biases) {
  __shared__ int pairs[JOB_PAIRS], starts[JOB_PAIRS];
  const int warp = warp_index(), n_rows = 16 * first_height, per_job = (n_rows + PART_ROWS - 1) / PART_ROWS;
  const int block_row = blockIdx.x % per_job * PART_ROWS;
  let_next_kernel_start();
  prepare_formats<TYPES>();
  wait_for_previous_kernel();

  const Job job = jobs[blockIdx.x / per_job];
  if (!job.count) return;
  const Stack w = warp < PART_WARPS ? STACK(first).relocated(first_addresses, job.matrix)
                                    : STACK(second).relocated(second_addresses, job.matrix);
  if (threadIdx.x < job.count) {
    const int pair = pairs[threadIdx.x] = order[job.first + threadIdx.x];
    starts[threadIdx.x] = activation_index(x_columns, x_tiled, GATED ? pair / USED : pair, 0);
  }
  __syncthreads();

  with_format<TYPES>(w.type, [&](auto format) {
    using Format = decltype(format);
    const Inputs inputs = {x, x_tiled, job.count, starts};
    const int row = block_row / 16 + warp % PART_WARPS * ROWS;
    if (job.count <= 16) multiply_strip<Format, 2>(w, job.matrix, row, inputs);
    else if (job.count <= 32) multiply_strip<Format, 4>(w, job.matrix, row, inputs);
    else multiply_strip<Format, JOB_PAIRS / 8>(w, job.matrix, row, inputs);
  });
  __syncthreads();

  for (int i = threadIdx.x; i < job.count * PART_ROWS / 8; i += 32 * WARPS) {
    const int pair = i / (PART_ROWS / 8), row = i % (PART_ROWS / 8) * 8;
    if (block_row + row >= n_rows) continue;
    float v[8], up[8];
    load8(v, dynamic_shared<float>() + pair * PITCH + row);
    if (GATED) load8(up, dynamic_shared<float>() + pair * PITCH + PART_ROWS + row);
    if (GATED) {
      const float scale = SCALING.of(pairs[pair] / USED);
      UNROLL for (int k = 0; k < 8; k++) v[k] *= scale, up[k] *= scale;
    }
    if (BIASED) UNROLL for (int k = 0, at = job.matrix * n_rows + block_row + row; k < 8; k++) {
      v[k] += first_biases[at + k] / (GATED ? 1 : GLU_HEADROOM);
      if (GATED) up[k] += second_biases[at + k];
    }
    if (GATED) UNROLL for (int k = 0; k < 8; k++) v[k] = GLU(v[k], up[k]) / GLU_HEADROOM;
    store8(y + (i64)pairs[pair] * y_columns, 0, 0, 0, block_row + row, v, n_saturated);
  }
}
