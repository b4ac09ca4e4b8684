// The last steps of the products that take more than one kernel.
#include "layers/quantization/gguf/product.cuh"

constexpr int MAX_SLICES = 8;  // see count_slices

// Adds what `wide` left: [n_slices, groups, height] fragments. A warp takes one fragment of the product.
// Grid (rows of tiles / 8, groups).
extern "C" __global__ void __maxnreg__(56)
    add_slices(const float4* slices, int n_slices, int height, PRODUCT_PARAMETERS) {
  __shared__ u64 squares[8];  // added up here first, since all blocks' atomics on a few words take turns
  const int place = blockIdx.x * 8 + threadIdx.x / 32, group = blockIdx.y, n_places = gated ? height / 2 : height;
  Product product = PRODUCT;
  product.y_squares = squares - 8 * group;
  let_next_kernel_start();
  if (threadIdx.x < 8) squares[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  const auto total = [&](int place) {
    const float4* first = slices + (group * height + place) * 32 + threadIdx.x % 32;
    float4 sum = {};
    UNROLL for (int s = 0; s < MAX_SLICES; s++)
      sum = sum + (s < n_slices ? first[s * gridDim.y * height * 32] : float4{});
    return sum;
  };
  if (place < n_places) {
    const Destination destination(product, place, group);
    if (gated) destination.store_gated(total(place), total(n_places + place));
    else destination.store(total(place));
  }
  if (!stream) return;
  __syncthreads();
  const int token = 8 * group + threadIdx.x;
  if (threadIdx.x < 8 && token < n_tokens) atomicAdd(y_squares + token, squares[threadIdx.x]);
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
