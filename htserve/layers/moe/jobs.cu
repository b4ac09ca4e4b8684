// Before and after the grouped products: sorts the pairs into jobs, and sums each token's results.
// Macros: USED, JOB_PAIRS, JOB_BYTES.
#include "layers/floats.cuh"
#include "layers/moe/jobs.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int THREADS = 1024;  // no model has more experts

// The sum of `value` over the block's earlier threads, and over all of them.
DEV int2 prefix_sum(int value) {
  __shared__ int totals[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
  UNROLL for (int by = 1; by < 32; by *= 2) {
    const int earlier = __shfl_up_sync(~0u, sum, by);
    if (lane >= by) sum += earlier;
  }
  __syncthreads();
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
  return make_int2(sum - value + warp_sum(lane < warp ? totals[lane] : 0), warp_sum(totals[lane]));
}

// A counting sort in one block. The order within an expert varies from run to run, and changes no pair's result.
extern "C" __global__ void __launch_bounds__(THREADS)
sort_pairs(const Choice* choices, int n_tokens, OWNED_PARAMETERS, int* order, Job* jobs, int n_jobs) {
  __shared__ int cursors[THREADS];
  const auto for_each_pair = [&](auto body) {
    for (int token = threadIdx.x; token < n_tokens; token += THREADS) {
      int matrices[USED];
      UNROLL for (int s = 0; s < USED; s++) matrices[s] = OWNED.place(choices[token * CHOICES + s].expert);
      UNROLL for (int s = 0; s < USED; s++) if (matrices[s] >= 0) body(token * USED + s, matrices[s]);
    }
    __syncthreads();
  };
  let_next_kernel_start();
  cursors[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  for_each_pair([&](int, int matrix) { atomicAdd(cursors + matrix, 1); });

  const int count = cursors[threadIdx.x], first = prefix_sum(count).x;
  cursors[threadIdx.x] = first;
  const int2 own_jobs = prefix_sum((count + JOB_PAIRS - 1) / JOB_PAIRS);
  for (int done = 0, job = own_jobs.x; done < count; done += JOB_PAIRS)
    jobs[job++] = {(int)threadIdx.x, first + done, min(count - done, JOB_PAIRS)};
  for (int job = own_jobs.y + threadIdx.x; job < n_jobs; job += THREADS) jobs[job] = {};
  for_each_pair([&](int pair, int matrix) { order[atomicAdd(cursors + matrix, 1)] = pair; });
}

// y = the weighted sum of fp16 `outputs` [pairs, 8 n_words], and of fp32 `shared` [tokens, 8 n_words] if it is given.
// The outputs are still divided by GLU_HEADROOM. A thread takes 8 columns; grid (tokens, columns / 1024).
extern "C" __global__ void __launch_bounds__(128)
combine(const Choice* choices, OWNED_PARAMETERS, const uint4* outputs, const float* shared, int n_words, float* y) {
  const int token = blockIdx.x, word = blockIdx.y * 128 + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (word >= n_words) return;
  choices += token * CHOICES;
  uint4 words[USED];
  UNROLL for (int s = 0; s < USED; s++)
    words[s] = OWNED.place(choices[s].expert) < 0 ? uint4{} : outputs[(i64)(token * USED + s) * n_words + word];

  const i64 at = ((i64)token * n_words + word) * 8;
  float sum[8] = {};
  if (shared) load8(sum, shared + at);
  UNROLL for (int i = 0; i < 8; i++) sum[i] *= choices[USED].weight;
  UNROLL for (int s = 0; s < USED; s++) {
    const u32 pairs[4] = {words[s].x, words[s].y, words[s].z, words[s].w};
    const float weight = GLU_HEADROOM * choices[s].weight;
    UNROLL for (int p = 0; p < 4; p++) {
      const float2 pair = unpack(pairs[p]);
      sum[2 * p] += weight * pair.x, sum[2 * p + 1] += weight * pair.y;
    }
  }
  save8(y + at, sum);
}
