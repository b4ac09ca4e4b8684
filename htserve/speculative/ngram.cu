// See ngram.py. One block a request. Macros: SHORTEST, LONGEST.
#include "layers/batch.cuh"

constexpr int AT_ONCE = 16;

extern "C" __global__ void __launch_bounds__(1024)
propose(const RequestRecord* records, const int* history, int history_stride, const int* req_indices, int* drafts,
        int depth) {
  __shared__ u64 of_warps[32];
  wait_for_previous_kernel();
  const int req_index = req_indices[blockIdx.x];
  if (req_index < 0) return;
  const int* tokens = history + req_index * history_stride;
  const int last = records[req_index].length;

  u64 best = 0;  // a match's length, then where it ends
  for (int first = threadIdx.x; first < last; first += 1024 * AT_ONCE) {
    u32 hits = 0;  // most places fail at their last token
    UNROLL for (int i = 0; i < AT_ONCE; i++) hits |= (tokens[min(first + 1024 * i, last)] == tokens[last]) << i;
    for (; hits; hits &= hits - 1) {
      const int end = first + 1024 * (__ffs(hits) - 1);
      if (end >= last) break;
      int length = 1;
      while (length < LONGEST && length <= end && tokens[end - length] == tokens[last - length]) length++;
      best = max(best, (u64)length << 32 | end);
    }
  }
  best = warp_max(best);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = best;
  __syncthreads();
  best = warp_max(of_warps[threadIdx.x % 32]);

  const int end = (u32)best, index = threadIdx.x;
  if (index < depth && best >> 32 >= SHORTEST)
    drafts[blockIdx.x * MAX_DRAFTS + index] = tokens[end + 1 + index % (last - end)];
}
