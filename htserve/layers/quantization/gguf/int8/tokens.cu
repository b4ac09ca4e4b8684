#include "layers/quantization/gguf/activations.cuh"
#include "layers/quantization/gguf/int8/operands.cuh"

// Row-major fp16, still to be multiplied by `x_scale` -> rotated int8, and each token's scale.
// A block takes a token, and a thread 32 columns, so eight lanes hold one transform.
extern "C" __global__ void __launch_bounds__(1024)
    quantize_tokens(const u16* x, int x_columns, float x_scale, u8* out, float* scales) {
  __shared__ u32 peaks[32];
  const int token = blockIdx.x, lane = threadIdx.x % 32, column = 32 * threadIdx.x;
  const bool present = column < x_columns;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float v[32];
  UNROLL for (int j = 0; j < 4; j++) {
    const uint4 word = present ? *reinterpret_cast<const uint4*>(x + (i64)token * x_columns + column + 8 * j) : uint4{};
    const u32 pairs[4] = {word.x, word.y, word.z, word.w};
    UNROLL for (int p = 0; p < 4; p++) {
      const int i = 8 * j + 2 * p;
      const float2 pair = unpack(pairs[p]), by = unpack(lane % 2 ? flips(32 + i) : flips(i));
      v[i] = pair.x * by.x, v[i + 1] = pair.y * by.y;
    }
  }
  hadamard(v, [](float& a, float& b) {
    const float sum = a + b;
    b = a - b, a = sum;
  });
  UNROLL for (int bit = 1; bit < 8; bit *= 2)
    UNROLL for (int i = 0; i < 32; i++) v[i] = fmaf(v[i], lane & bit ? -1.f : 1.f, shfl_xor(v[i], bit));

  u32 bits = 0;  // compared as integers, so that a NaN wins and reaches the product
  UNROLL for (int i = 0; i < 32; i++) bits = max(bits, __float_as_uint(fabsf(v[i])));
  bits = warp_max_u32(bits);
  if (lane == 0) peaks[threadIdx.x / 32] = bits;
  __syncthreads();
  const float peak = __uint_as_float(warp_max_u32(lane < blockDim.x / 32 ? peaks[lane] : 0));

  if (threadIdx.x == 0) scales[token] = x_scale * peak / LARGEST_CODE;
  if (!present) return;
  const float factor = codes_per_unit(peak);
  UNROLL for (int i = 0; i < 32; i += 8)
    *reinterpret_cast<uint2*>(out + activation_index(x_columns, true, token, column + i)) = make_uint2(
        codes(v[i], v[i + 1], v[i + 2], v[i + 3], factor), codes(v[i + 4], v[i + 5], v[i + 6], v[i + 7], factor));
}
