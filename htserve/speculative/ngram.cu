// See ngram.py. One block a seat. Macros: SHORTEST, LONGEST.
#include "layers/batch.cuh"

extern "C" __global__ void __launch_bounds__(1024)
propose(const Seat* seats, const int* history, int history_stride, const int* batch_seats, int* drafts, int depth) {
  __shared__ u64 of_warps[32];
  wait_for_previous_kernel();
  const int seat = batch_seats[blockIdx.x];
  if (seat < 0) return;
  const int* tokens = history + seat * history_stride;
  const int last = seats[seat].length;

  u64 best = 0;  // a match's length, then where it ends
  for (int end = threadIdx.x; end < last; end += 1024) {
    int length = 0;
    while (length < LONGEST && length <= end && tokens[end - length] == tokens[last - length]) length++;
    best = max(best, (u64)length << 32 | end);
  }
  best = warp_max(best);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = best;
  __syncthreads();
  best = warp_max(of_warps[threadIdx.x % 32]);

  const int end = (u32)best, index = threadIdx.x;
  if (index < depth)
    drafts[blockIdx.x * MAX_DRAFTS + index] = best >> 32 >= SHORTEST ? tokens[end + 1 + index % (last - end)] : -1;
}
