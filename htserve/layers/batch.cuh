// The device's view of batch.py and requests.py.
#pragma once
#include "cuda/prelude.cuh"

constexpr int MAX_DRAFTS = 15;  // as in specs/draft.py; the size of an `Outcome` checks that
constexpr int MAX_END_TOKENS = 16;

struct SeqSpan {
  int first_row, n_rows, n_live, position, req_index, slot;
};

struct RequestRecord {
  int length;  // tokens consumed, which is also the index of the last token
  int limit, slot, adjusted, constrained, top_k;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  u64 seed;
  int rope_offset, padding;
  int end_tokens[MAX_END_TOKENS];
};

// An entry of a request's counts is twice the times a token was generated, plus one if the prompt holds it.
constexpr int ONE_GENERATED = 2;
