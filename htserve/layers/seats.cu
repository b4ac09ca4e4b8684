// Opens and closes a decode step. seats.py describes both kernels. One block a run.
#include "layers/batch.cuh"

// This kernel lets no other start early. So later ones may read the runs, and whatever earlier passes wrote, before
// they wait.
extern "C" __global__ void window(const Seat* seats, const int* history, int history_stride, const int* batch_seats,
                                  const int* drafts, int start, int width, Run* runs, int* tokens) {
  wait_for_previous_kernel();
  const int index = blockIdx.x, lane = threadIdx.x, seat = batch_seats[index];
  Run run = {index * width, width, 0, 0, 0, 0};
  int token = 0;
  if (seat >= 0) {
    const int length = seats[seat].length;
    const int offered = lane == 0            ? history[seat * history_stride + length]
                        : lane <= MAX_DRAFTS ? drafts[index * MAX_DRAFTS + lane - 1]
                                             : -1;
    const int n_offered = min(__ffs(__ballot_sync(~0u, offered < 0)) - 1, seats[seat].limit - 1 - length);
    run = {index * width, width, max(min(n_offered - start, width), 0), length + start, seat, seats[seat].slot};
    token = shfl(offered, (lane + start) % 32);
  }
  if (lane < width) tokens[run.first_row + lane] = lane < run.n_live ? token : 0;
  if (lane == 0) runs[index] = run;
  __threadfence();
}

struct Outcome {
  int n_tokens, n_drafted, tokens[MAX_DRAFTS + 1];
};

extern "C" __global__ void commit(const Run* runs, const int* tokens, const int* picks, Seat* seats, int* history,
                                  int history_stride, int* counts, int first_token, int n_own_tokens, int* n_stored,
                                  const float4* hidden, float* last_hidden, int n_embd, i64 slot_stride,
                                  Outcome* outcomes) {
  __shared__ int n_accepted;
  wait_for_previous_kernel();
  const Run run = runs[blockIdx.x];
  if (threadIdx.x < 32) {  // a lane a row
    const int lane = threadIdx.x;
    Seat& seat = seats[run.seat];
    const bool live = lane < run.n_live && run.position == seat.length;
    const int pick = live ? picks[run.first_row + lane] : -1;
    bool ends = false;
    UNROLL for (int i = 0; i < MAX_END_TOKENS; i++) ends |= pick == seat.end_tokens[i];
    const bool last = live && (ends || lane + 1 == run.n_live || pick != tokens[run.first_row + lane + 1]);
    const int n = __ffs(__ballot_sync(~0u, last));
    if (lane < n) {
      outcomes[blockIdx.x].tokens[lane] = history[run.seat * history_stride + run.position + 1 + lane] = pick;
      if (pick >= first_token && pick < first_token + n_own_tokens)
        atomicAdd(&counts[run.seat * n_own_tokens + pick - first_token], ONE_GENERATED);
    }
    if (lane == n - 1) {
      seat.length = run.position + n;
      if (ends) seat.limit = run.position + n + 1;
    }
    if (lane == 0) {
      outcomes[blockIdx.x].n_tokens = n_accepted = n;
      outcomes[blockIdx.x].n_drafted = max(run.n_live - 1, 0);
      if (run.n_live) n_stored[run.slot * slot_stride] = run.position + 1;
    }
  }
  __syncthreads();
  if (!hidden || !run.n_live) return;
  const float4* row = hidden + (run.first_row + max(n_accepted - 1, 0)) * (n_embd / 4);
  float4* kept = reinterpret_cast<float4*>(last_hidden + run.slot * slot_stride);
  for (int i = threadIdx.x; i < n_embd / 4; i += blockDim.x) kept[i] = row[i];
}
