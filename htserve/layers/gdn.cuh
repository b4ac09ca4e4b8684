// Where a Gated DeltaNet value head finds its inputs and its state. Macros: DIM, RING, STATE_BYTES, that of
// tree.cuh, and GROUP: how many neighbouring value heads share a key head, or 0 if they take the key heads in turn.
#pragma once
#include "layers/batch.cuh"
#include "layers/floats.cuh"
#include "layers/tree.cuh"

struct alignas(16) Inputs {  // of one token, as pairs of fp16
  u32 qkv[3][DIM / 2], beta_alpha;
};

struct State {
  float matrix[DIM][DIM];  // [key, value]
  Inputs ring[RING];
};
static_assert(sizeof(State) == STATE_BYTES);  // as specs/gdn.py lays it out

#define HEAD_PARAMETERS                                                                                      \
  const SeqSpan *seqs, const float *qkv, const float *beta, const float *alpha, int row_stride, int n_key_heads, \
      float *slots, i64 slot_stride
#define HEAD(index, seq) \
  Head{int(index), n_key_heads, reinterpret_cast<State*>(slots + seq.slot * slot_stride) + (index)}

struct Head {
  int index, n_key_heads;
  State* state;

  // Of its q, k or v, in a row of `qkv`.
  DEV int first_channel(int kind) const {
    return (kind * n_key_heads + (kind == 2 ? index : GROUP ? index / max(GROUP, 1) : index % n_key_heads)) * DIM;
  }
};
