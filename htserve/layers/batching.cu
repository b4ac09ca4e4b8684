// The verify window of a decode step: see batching.py. One block a sequence.
// Macros: SEQ_SPAN_BYTES and RECORD_BYTES, the sizes that Python gives these structs.
#include "layers/batch.cuh"

static_assert(sizeof(SeqSpan) == SEQ_SPAN_BYTES);
static_assert(sizeof(RequestRecord) == RECORD_BYTES);

// This kernel lets no other start early. So later ones may read the spans, and whatever earlier passes wrote, before
// they wait.
extern "C" __global__ void window(const RequestRecord* records, const int* history, int history_stride,
                                  const int* req_indices, const int* drafts, int start, int width, SeqSpan* seqs,
                                  int* tokens, int* rope_positions) {
  wait_for_previous_kernel();
  const int index = blockIdx.x, lane = threadIdx.x, req_index = req_indices[index];
  SeqSpan seq = {index * width, width, 0, 0, 0, 0};
  int token = 0, rope_position = 0;
  if (req_index >= 0) {
    const int length = records[req_index].length;
    const int offered = lane == 0            ? history[req_index * history_stride + length]
                        : lane <= MAX_DRAFTS ? drafts[index * MAX_DRAFTS + lane - 1]
                                             : -1;
    const int n_offered = min(__ffs(__ballot_sync(~0u, offered < 0)) - 1, records[req_index].limit - 1 - length);
    const int n_live = max(min(n_offered - start, width), 0);
    seq = {index * width, width, n_live, length + start, req_index, records[req_index].slot};
    token = shfl(offered, (lane + start) % 32);
    rope_position = seq.position + lane + records[req_index].rope_offset;
  }
  if (lane < width) {
    tokens[seq.first_row + lane] = lane < seq.n_live ? token : 0;
    rope_positions[seq.first_row + lane] = rope_position;
  }
  if (lane == 0) seqs[index] = seq;
  __threadfence();
}
