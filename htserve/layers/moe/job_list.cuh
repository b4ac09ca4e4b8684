// A block's list of what its tokens chose, by expert. A *job* is an expert with up to 8 of its pairs, which is as many
// as one tensor-core operand holds. Pairs are counted from the block's first token.
// Macros: those of decoding.cuh; EXPERTS.
#pragma once
#include "layers/moe/decoding.cuh"

struct Job {
  int matrix;  // in its stack
  bool routed;
  int n_pairs;
  const u16* pairs;

  DEV int pair(int i) const { return pairs[min(i, n_pairs - 1)]; }  // past the last, that one again
};

// Lives in shared memory. TOKENS is the most that a block takes.
template <int TOKENS> struct JobList {
  static_assert(TOKENS <= 32);
  static constexpr int MAX_PAIRS = TOKENS * CHOICES;
  Choice choices[MAX_PAIRS];  // with matrices for experts, or -1 where this rank has nothing to do
  u32 takers[EXPERTS + 1];    // a bit for each token that chose the matrix. The shared expert is the last.
  u16 first_job[EXPERTS + 1], pairs[8 * MAX_PAIRS];
  u8 n_pairs[MAX_PAIRS];
  int n_jobs;

  // The whole block calls this, with its first token's choices and the GateUp or Down that it works for.
  template <class Product> DEV void make(const Product& product, const Choice* given, int n_tokens) {
    for (int i = threadIdx.x; i <= EXPERTS; i += blockDim.x) takers[i] = 0;
    __syncthreads();
    NO_UNROLL for (int pair = threadIdx.x; pair < n_tokens * CHOICES; pair += blockDim.x) {
      choices[pair] = {product.matrix(pair, __ldcg(&given[pair].expert)), __ldcg(&given[pair].weight)};
      if (choices[pair].expert >= 0) atomicAdd(takers + entry(pair), 1u << pair / CHOICES);  // a token's all differ
    }
    __syncthreads();
    if (warp_index() == 0) number_jobs(n_tokens);
    __syncthreads();
  }

  DEV Job operator[](int job) const {
    const int first = pairs[8 * job];
    return {choices[first].expert, is_routed(first), n_pairs[job], pairs + 8 * job};
  }

 private:
  DEV int entry(int pair) const { return is_routed(pair) ? choices[pair].expert : EXPERTS; }

  // For one warp. Every block finds the same order.
  DEV void number_jobs(int n_tokens) {
    const int lane = threadIdx.x % 32;
    int count = 0;
    NO_UNROLL for (int start = 0; start < n_tokens * CHOICES; start += 32) {
      const int pair = start + lane, token = pair / CHOICES;
      const u32 tokens = token < n_tokens && choices[pair].expert >= 0 ? takers[entry(pair)] : 0;
      const int n_takers = __popc(tokens), rank = __popc(tokens & ((1u << token % 32) - 1));
      int job = count;  // an expert's first pair sets all of its jobs aside
      UNROLL for (int filled = 0; filled < TOKENS; filled += 8) {
        const u32 votes = __ballot_sync(~0u, rank == 0 && n_takers > filled);
        job += __popc(votes & ((1u << lane) - 1)), count += __popc(votes);
      }
      if (tokens && rank == 0) first_job[entry(pair)] = job;
      __syncwarp();
      if (tokens) {
        const int at = 8 * first_job[entry(pair)] + rank;
        pairs[at] = pair;
        if (rank % 8 == 0) n_pairs[at / 8] = min(n_takers - rank, 8);
      }
    }
    if (lane == 0) n_jobs = count;
  }
};
