// Accepts drafts and ends a step: see verification.py. One block a sequence. Macros: OUTCOME_BYTES.
#include "layers/batch.cuh"

struct Outcome {
  int n_tokens, n_drafted, tokens[MAX_DRAFTS + 1];
};
static_assert(sizeof(Outcome) == OUTCOME_BYTES);

extern "C" __global__ void commit(const SeqSpan* seqs, const int* tokens, const int* picks, RequestRecord* records,
                                  int* history, int history_stride, int* counts, int first_token, int n_own_tokens,
                                  int* n_stored, const float4* hidden, float* last_hidden, int n_embd, i64 slot_stride,
                                  Outcome* outcomes) {
  __shared__ int n_accepted;
  wait_for_previous_kernel();
  const SeqSpan seq = seqs[blockIdx.x];
  if (threadIdx.x < 32) {  // a lane a row
    const int lane = threadIdx.x;
    RequestRecord& request = records[seq.req_index];
    const bool live = lane < seq.n_live && seq.position == request.length;
    const int pick = live ? picks[seq.first_row + lane] : -1;
    bool ends = false;
    UNROLL for (int i = 0; i < MAX_END_TOKENS; i++) ends |= pick == request.end_tokens[i];
    const bool last = live && (ends || lane + 1 == seq.n_live || pick != tokens[seq.first_row + lane + 1]);
    const int n = __ffs(__ballot_sync(~0u, last));
    if (lane < n) {
      outcomes[blockIdx.x].tokens[lane] = history[seq.req_index * history_stride + seq.position + 1 + lane] = pick;
      if (pick >= first_token && pick < first_token + n_own_tokens)
        atomicAdd(&counts[seq.req_index * n_own_tokens + pick - first_token], ONE_GENERATED);
    }
    if (lane == n - 1) {
      request.length = seq.position + n;
      if (ends) request.limit = seq.position + n + 1;
    }
    if (lane == 0) {
      outcomes[blockIdx.x].n_tokens = n_accepted = n;
      outcomes[blockIdx.x].n_drafted = max(seq.n_live - 1, 0);
      if (seq.n_live) n_stored[seq.slot * slot_stride] = seq.position + 1;
    }
  }
  __syncthreads();
  if (!hidden || !seq.n_live) return;
  const float4* row = hidden + (seq.first_row + max(n_accepted - 1, 0)) * (n_embd / 4);
  float4* kept = reinterpret_cast<float4*>(last_hidden + seq.slot * slot_stride);
  for (int i = threadIdx.x; i < n_embd / 4; i += blockDim.x) kept[i] = row[i];
}
