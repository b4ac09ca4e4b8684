// The last steps of the products that take more than one kernel.
#include "layers/quantization/gguf/product.cuh"

// Adds what `wide` left: [n_slices, height, groups] fragments. A warp takes one fragment of the product.
extern "C" __global__ void __launch_bounds__(256)
    add_slices(const float4* slices, int n_slices, int height, PRODUCT_PARAMETERS) {
  const int n_groups = (n_tokens + 7) / 8, per_slice = height * n_groups * 32;
  const int n_sums = gated ? per_slice / 2 : per_slice;
  const int i = blockIdx.x * 256 + threadIdx.x, place = i / 32 / n_groups, group = i / 32 % n_groups;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (i >= n_sums) return;
  const auto total = [&](const float4* first) {
    float4 sum = {};
    for (int s = 0; s < n_slices; s += 8) {  // in batches, so that the loads overlap
      float4 batch[8];
      UNROLL for (int k = 0; k < 8; k++) batch[k] = s + k < n_slices ? first[(s + k) * per_slice] : float4{};
      UNROLL for (int k = 0; k < 8; k++) sum = sum + batch[k];
    }
    return sum;
  };
  if (gated) PRODUCT.store_gated(place, group, total(slices + i), total(slices + n_sums + i));
  else PRODUCT.store(place, group, total(slices + i));
}

// cuBLAS's fp16 [tokens, 2, n_columns], still to be multiplied by `factor` -> row-major GLU(first half, second half),
// divided by GLU_HEADROOM. A thread takes 8 columns; grid (tokens, columns / 1024).
extern "C" __global__ void __launch_bounds__(128)
    gate(const uint4* product, int n_columns, float factor, u16* x, int x_columns, int x_tiled, u64* n_saturated) {
  const int token = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= n_columns) return;
  product += ((i64)token * 2 * n_columns + column) / 8;
  const uint4 g = product[0], u = product[n_columns / 8];
  const u32 gates[4] = {g.x, g.y, g.z, g.w}, ups[4] = {u.x, u.y, u.z, u.w};
  float v[8];
  UNROLL for (int p = 0; p < 4; p++) {
    const float2 gate = unpack(gates[p]), up = unpack(ups[p]);
    v[2 * p] = GLU(factor * gate.x, factor * up.x) / GLU_HEADROOM;
    v[2 * p + 1] = GLU(factor * gate.y, factor * up.y) / GLU_HEADROOM;
  }
  store8(x, x_columns, x_tiled, token, column, v, n_saturated);
}

// cuBLAS's fp16, times `factor` -> fp32. A sum that overflowed counts as saturated. A thread takes 8 values.
extern "C" __global__ void __launch_bounds__(256)
    widen(const uint4* halves, int n_words, float factor, float4* floats, u64* n_saturated) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (i >= n_words) return;
  const uint4 word = halves[i];
  const auto four = [&](u32 first, u32 second) {
    const float2 a = unpack(first), b = unpack(second);
    count_saturated(n_saturated, a.x, a.y, b.x, b.y);
    return make_float4(factor * a.x, factor * a.y, factor * b.x, factor * b.y);
  };
  floats[2 * i] = four(word.x, word.y), floats[2 * i + 1] = four(word.z, word.w);
}
