// What the kernels of the experts' prefill share. A *pair* is a token and one of its routed choices, numbered
// token * USED + nth. `order` lists the pairs of this rank's experts, expert by expert.
#pragma once
#include "layers/moe/choices.cuh"

// At most JOB_PAIRS neighbours in `order`, all of one expert. The jobs after the last have no pairs.
struct __align__(16) Job {
  int matrix, first, count;
};
static_assert(sizeof(Job) == JOB_BYTES);  // as experts.py allocates it
