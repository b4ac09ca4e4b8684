// Where a router sends a token: see experts.py. Macros: USED.
#pragma once
#include "cuda/prelude.cuh"

constexpr int CHOICES = USED + 1;  // a token's choices; the last is the shared expert

struct Choice {
  int expert;  // -1 for padding
  float weight;
};

#define OWNED_PARAMETERS int first_owned, int n_owned
#define OWNED Owned{first_owned, n_owned}

// The routed experts that this rank holds.
struct Owned {
  int first, count;

  DEV int place(int expert) const { return expert >= first && expert < first + count ? expert - first : -1; }
};
