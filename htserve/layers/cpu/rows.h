// What the operators share. Rows have a multiple of LANES values.
#pragma once
#include "cpu/kernel.h"

struct SeqSpan {  // as in batch.py
  int first_row, n_rows, n_live, position, req_index, slot;
};

INLINE float sum_of_squares(const float* x, int n) {
  Floats sums = 0;
  for (int c = 0; c < n; c += LANES) sums += load(x + c) * load(x + c);
  return sum_lanes(sums);
}

INLINE float inverse_rms(const float* x, int n, float eps) { return 1 / __builtin_sqrtf(sum_of_squares(x, n) / n + eps); }

// y = the RMS norm of x, or without a weight x itself.
INLINE void norm_or_copy(const float* x, Tensor<float> weight, float eps, int n, float* y) {
  const float factor = weight ? inverse_rms(x, n, eps) : 1;
  for (int c = 0; c < n; c += LANES) store(y + c, weight ? load(x + c) * factor * load(&weight[c]) : load(x + c));
}
