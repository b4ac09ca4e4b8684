#include "cuda/prelude.cuh"

// FAULT picks a mistake; 0 makes none. `zero` keeps the compiler from seeing it.
extern "C" __global__ void __launch_bounds__(64) faulty(float* out, int zero) {
  if (FAULT != 1) wait_for_previous_kernel();
  __shared__ float fixed[64];
  float* dynamic = dynamic_shared<float>();
  if (FAULT == 2) *(float4*)(out + 1 + zero) = make_float4(0, 0, 0, 0);
  if (FAULT == 3) threadIdx.x % 2 ? __syncthreads() : __syncwarp();
  if (FAULT == 4) fixed[64 + zero] = 0;
  if (FAULT == 5) dynamic[64 + zero] = 0;
  if (FAULT == 6) *(float*)(size_t)(64 + zero) = 0;
  if (FAULT == 7 && threadIdx.x % 32 > 3) return;
  fixed[threadIdx.x] = warp_sum(1.f);
  if (threadIdx.x < 16) copy_async16(dynamic + 4 * threadIdx.x, out + 4 * threadIdx.x, true);
  commit_copies();
  if (FAULT != 8) wait_copies<0>();
  if (FAULT != 9) __syncthreads();
  out[threadIdx.x] = fixed[63 - threadIdx.x] + dynamic[threadIdx.x];
}
