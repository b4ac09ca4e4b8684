// The experts in decoding, for several tokens. A block takes a group of them, and reads an expert once
// for all that chose it. A pair has a column of the tensor cores' product to itself, so the batch changes no bit.
//
// Macros: those of job_list.cuh; GATE_UP_TOKENS and DOWN_TOKENS, the most in a group; REGISTERS, a thread's budget;
// HIDDEN_ROWS, the rows of tiles of the wider expert, with its padding.
#include "layers/moe/job_list.cuh"

// The grid's first dimension cuts the tokens into even groups. They go through the rows of tiles side by side, so that
// they share their reads in L2.
struct Group {
  int first, count;

  DEV explicit Group(int n_tokens) {
    const int size = (n_tokens + gridDim.x - 1) / gridDim.x;
    first = blockIdx.x * size, count = min(n_tokens - first, size);
  }
};

// A C fragment: the products with the lanes' tokens of x. Other warps hide the wait for each tile, and do it better
// than prefetching or a second buffer.
template <bool WAITS> DEV float4 multiply(const Slice& slice, const u16* x, int token) {
  const uint4* words = token_words(x, slice.w.width, token);
  float sums[1][1][4] = {};
  if (!slice.is_empty())
    with_format<TYPES>(slice.w.type, [&](auto format) {
      using Format = decltype(format);
      const u8* source = slice.start<Format>();
      Format tile[1];
      tile[0].load(source, threadIdx.x % 32);
      if (WAITS) wait_for_previous_kernel();
      NO_UNROLL for (int column = slice.first;;) {
        multiply_tiles<Sums::SHRUNK>(tile, [&](int, int j) { return words[256 * column + 32 * j]; }, sums);
        if ((column += slice.step) >= slice.w.width) break;
        tile[0].load(source += slice.step * Format::TILE_BYTES, threadIdx.x % 32);
      }
      unshrink<Format>(sums);
    });
  return fragment(sums[0][0]);
}

// An *item* is a job's row of tiles, and a group's blocks take its items in turn. Grid (groups, any number).
extern "C" __global__ void __maxnreg__(REGISTERS) gate_up(GATE_UP_PARAMETERS, const Choice* choices, int n_tokens) {
  __shared__ JobList<GATE_UP_TOKENS> jobs;
  __shared__ float4 fragments[2][2 * SLICES][32];  // one item's are added up while the next one's are made
  __shared__ float scales[GATE_UP_TOKENS];
  const GateUp self = GATE_UP;
  const Group group(n_tokens);
  const int warp = warp_index(), lane = threadIdx.x % 32;
  prepare_formats<TYPES>();
  wait_for_previous_kernel();
  let_next_kernel_start();  // in this order, so that `down` may read the choices and addresses as soon as it starts
  if (x_squares && lane < group.count) prefetch_l1(x_squares + group.first + lane);
  jobs.make(self, choices + group.first * CHOICES, group.count);
  if (threadIdx.x < group.count) scales[threadIdx.x] = SCALING.of(group.first + threadIdx.x);

  const u32 n_jobs = jobs.n_jobs;
  NO_UNROLL for (u32 item = blockIdx.y, turn = 0; item < n_jobs * HIDDEN_ROWS; item += gridDim.y, turn ^= 1) {
    const Job job = jobs[item % n_jobs];
    const int row = item / n_jobs, token = group.first + job.pair(lane / 4) / CHOICES;
    fragments[turn][warp][lane] = multiply<false>(self.slice(job.routed, row, warp).of(job.matrix), x, token);
    __syncthreads();
    if (const Cell cell = {lane % 16, int(threadIdx.x / 16)}; cell.token < job.n_pairs) {
      const int pair = job.pair(cell.token);
      const auto part = [&](int warp) { return cell.in(fragments[turn][warp]); };
      self.store(group.first * CHOICES + pair, job.matrix, 16 * row + cell.row, scales[pair / CHOICES], part);
    }
  }
}

// The warps take the jobs' slices in turn, and then 16 threads take each token. Grid (groups, rows of tiles).
extern "C" __global__ void __maxnreg__(REGISTERS) down(DOWN_PARAMETERS, const Choice* choices, int n_tokens) {
  __shared__ JobList<DOWN_TOKENS> jobs;
  __shared__ Down::Partial partial[DOWN_TOKENS * CHOICES];
  const Down self = DOWN;
  const Group group(n_tokens);
  const int warp = warp_index(), lane = threadIdx.x % 32, own = min(int(threadIdx.x / 16), group.count - 1);
  const int row = blockIdx.y, column = 16 * row + lane % 16;
  let_next_kernel_start();
  prepare_formats<TYPES>();
  const float2 preloaded = self.preload(group.first + own, column);
  jobs.make(self, choices + group.first * CHOICES, group.count);

  const int n_slices = jobs.n_jobs * DOWN_SLICES;
  NO_UNROLL for (int i = warp; i < n_slices; i += blockDim.x / 32) {
    const Job job = jobs[i / DOWN_SLICES];
    const Slice slice = self.slice(job.routed, row, i % DOWN_SLICES).of(job.matrix);
    const auto times = [&](const u16* x, int token) { return multiply<true>(slice, x, token); };
    const float4 sums = self.product(slice, group.first * CHOICES + job.pair(lane / 4), times);
    UNROLL for (int k = 0; k < 2; k++)
      if (const int nth = lane % 4 * 2 + k; nth < job.n_pairs) {
        float* out = partial[job.pair(nth)][i % DOWN_SLICES] + lane / 4;
        out[0] = element(sums, k), out[8] = element(sums, 2 + k);
      }
  }
  wait_for_previous_kernel();
  __syncthreads();
  if (2 * warp >= group.count) return;
  const bool wanted = threadIdx.x / 16 < group.count;
  self.store(group.first + own, column, wanted, preloaded, jobs.choices + own * CHOICES, partial + own * CHOICES);
}
