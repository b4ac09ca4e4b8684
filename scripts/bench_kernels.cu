#include "cuda/prelude.cuh"

// Reads 16 KiB a block. Its one store is unlikely, and only keeps the loads from being optimized away.
extern "C" __global__ void __launch_bounds__(256) read_only(uint4* words) {
  u32 sum = 0;
  wait_for_previous_kernel();
  UNROLL for (int i = 0; i < 4; i++) {
    const uint4 word = words[blockIdx.x * 1024 + i * 256 + threadIdx.x];
    sum ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (sum == 0x9e3779b9) words->x = sum;
}
