// fp16 times `factor` -> fp32: see halves.py. A thread takes 8 values.
#include "layers/quantization/gguf/activations.cuh"

extern "C" __global__ void __launch_bounds__(256)
    widen(const uint4* halves, int n_words, float factor, float4* floats, u64* n_saturated) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (i >= n_words) return;
  const uint4 word = halves[i];
  const auto four = [&](u32 first, u32 second) {
    const float2 a = unpack(first), b = unpack(second);
    const auto size = [](float v) { return fminf(fabsf(v), INF); };  // opposite overflows add up to a NaN
    count_saturated(n_saturated, size(a.x), size(a.y), size(b.x), size(b.y));
    return make_float4(factor * a.x, factor * a.y, factor * b.x, factor * b.y);
  };
  floats[2 * i] = four(word.x, word.y), floats[2 * i + 1] = four(word.z, word.w);
}
