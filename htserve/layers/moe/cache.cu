// A layer's cache of experts: see cache.py. Macros: USED, THREADS (at least the layer's experts), COPY_BYTES.
#include "layers/moe/choices.cuh"

// An expert's gate, up and down matrices lie in three stacks in host memory, and back to back in a line.
struct Stacks {
  const u8* first[3];
  int bytes[3];

  // addresses: [3, n_experts]. An expert with no line is read where it lies in host memory.
  DEV void publish(const u8** addresses, int n_experts, int expert, const u8* line) const {
    int offset = 0;
    UNROLL for (int m = 0; m < 3; offset += bytes[m++])
      addresses[m * n_experts + expert] = line ? line + offset : first[m] + (i64)expert * bytes[m];
  }

  DEV u64 line_bytes() const { return (u64)bytes[0] + bytes[1] + bytes[2]; }
};

#define STACKS_PARAMETERS const u8 *gates, const u8 *ups, const u8 *downs, int gate_bytes, int up_bytes, int down_bytes
#define STACKS Stacks{{gates, ups, downs}, {gate_bytes, up_bytes, down_bytes}}

// A list of these ends with one that has no line.
struct Copy {
  u8* line;
  i64 expert;
};
static_assert(sizeof(Copy) == COPY_BYTES);

enum { CHOSEN, MISSED, FETCHED_BYTES };  // the counters, as in cache.py

// Gives the chosen experts that are missing the free lines, and then those of the least used others. A prompt, whose
// `decay` is 0, evicts nothing. One block, in which a thread stands for the expert and for the line of its number.
extern "C" __global__ void __launch_bounds__(THREADS)
assign(STACKS_PARAMETERS, u8* const* lines, int* owners, int n_lines, float* scores, OWNED_PARAMETERS,
       const Choice* choices, int n_tokens, float decay, const u8** addresses, Copy* copies, u64* counters) {
  __shared__ const u8* line_of[THREADS];
  __shared__ int uses[THREADS], missing[THREADS], n_missing, n_copies;
  __shared__ float score_of[THREADS], worth[THREADS];
  const int i = threadIdx.x;
  let_next_kernel_start();
  const int owner = i < n_lines ? owners[i] : -1;
  u8* const line = i < n_lines ? lines[i] : nullptr;
  const float score = i < n_owned ? scores[i] : 0.f;
  uses[i] = 0, line_of[i] = nullptr;
  if (i == 0) n_missing = n_copies = 0;
  __syncthreads();
  if (owner >= 0) line_of[owner] = line;

  wait_for_previous_kernel();
  for (int pair = i; pair < n_tokens * USED; pair += THREADS)
    if (const int expert = OWNED.place(choices[pair / USED * CHOICES + pair % USED].expert); expert >= 0)
      atomicAdd(uses + expert, 1);
  __syncthreads();
  if (uses[i] && !line_of[i]) missing[atomicAdd(&n_missing, 1)] = i;
  score_of[i] = decay * score + uses[i];
  __syncthreads();

  if (n_missing) {
    const float own = worth[i] = !line ? INF : owner < 0 ? -1.f : uses[owner] || !decay ? INF : score_of[owner];
    __syncthreads();
    int rank = 0;  // of equals, the last line goes first: the first ones are only lent
    for (int j = 0; j < n_lines; j++) rank += worth[j] < own || (worth[j] == own && j > i);
    if (own < INF && rank < n_missing) {
      const int expert = owners[i] = missing[rank];
      line_of[expert] = line;
      copies[atomicAdd(&n_copies, 1)] = {line, expert};
    }
    __syncthreads();
  }
  if (uses[i]) STACKS.publish(addresses, n_owned, i, line_of[i]);
  if (i == 0) copies[n_copies] = {}, atomicAdd(counters + FETCHED_BYTES, n_missing * STACKS.line_bytes());
  if (!decay) return;
  if (i < n_owned) scores[i] = score_of[i];
  if (const int n_chosen = warp_sum(uses[i]); i % 32 == 0) atomicAdd(counters + CHOSEN, n_chosen);
  if (i == 0) atomicAdd(counters + MISSED, n_missing);
}

// Gives every expert that has no line a place in `buffer`. One block.
extern "C" __global__ void __launch_bounds__(THREADS)
stage(STACKS_PARAMETERS, u8* const* lines, const int* owners, int n_lines, int n_experts, u8* buffer,
      const u8** addresses, Copy* copies, u64* counters) {
  __shared__ u8* line_of[THREADS];
  __shared__ int n_copies;
  const int i = threadIdx.x;
  wait_for_previous_kernel();
  line_of[i] = nullptr;
  if (i == 0) n_copies = 0;
  __syncthreads();
  if (i < n_lines && owners[i] >= 0) line_of[owners[i]] = lines[i];
  __syncthreads();
  if (i < n_experts) {
    if (!line_of[i]) copies[atomicAdd(&n_copies, 1)] = {line_of[i] = buffer + i * STACKS.line_bytes(), i};
    STACKS.publish(addresses, n_experts, i, line_of[i]);
  }
  __syncthreads();
  if (i == 0) copies[n_copies] = {}, atomicAdd(counters + FETCHED_BYTES, n_copies * STACKS.line_bytes());
}

// Carries the copies out. A few blocks fill the link, as long as each thread has several loads under way.
extern "C" __global__ void __launch_bounds__(256) fetch(STACKS_PARAMETERS, const Copy* copies) {
  constexpr int DEPTH = 4;
  const int first = blockIdx.x * 256 + threadIdx.x, stride = gridDim.x * 256;
  const Stacks stacks = STACKS;
  const int ends[3] = {gate_bytes / 16, (gate_bytes + up_bytes) / 16, int(stacks.line_bytes() / 16)};  // in words
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (Copy copy = *copies; copy.line; copy = *++copies) {
    const auto source = [&](int word) {
      const auto in = [&](int m, int start) {
        return stacks.first[m] + copy.expert * stacks.bytes[m] + 16 * (word - start);
      };
      return word < ends[0] ? in(0, 0) : word < ends[1] ? in(1, ends[0]) : in(2, ends[1]);
    };
    for (int word = first; word < ends[2]; word += DEPTH * stride) {
      uint4 words[DEPTH];
      UNROLL for (int d = 0, at = word; d < DEPTH; d++, at += stride)
        if (at < ends[2]) words[d] = load_streaming<uint4>(source(at));
      UNROLL for (int d = 0, at = word; d < DEPTH; d++, at += stride)
        if (at < ends[2]) reinterpret_cast<uint4*>(copy.line)[at] = words[d];
    }
  }
}
