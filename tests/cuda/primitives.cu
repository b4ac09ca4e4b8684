#include "cuda/prelude.cuh"

extern "C" __global__ void echo(i64* out, const float* absent, int small, i64 large, float real, int flag) {
  wait_for_previous_kernel();
  out[0] = absent == nullptr, out[1] = small, out[2] = large, out[3] = __float_as_uint(real), out[4] = flag;
}

extern "C" __global__ void count_up(int* counters) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  counters[((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] += STEP;
}

extern "C" __global__ void halves(const u32* a, const u32* b, const u32* c, u32* out) {
  wait_for_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[3 * i] = hsub(a[i], b[i]), out[3 * i + 1] = hmul(a[i], b[i]), out[3 * i + 2] = hfma(a[i], b[i], c[i]);
}

extern "C" __global__ void round_trip(float4* values) {
  wait_for_previous_kernel();
  const float4 v = values[threadIdx.x];
  const float2 pair = unpack(pack(v.x, v.y));
  values[threadIdx.x] = make_float4(pair.x, pair.y, to_float(to_half(v.z)), -INF);
}

// c[16, 16] = a[16, 16] b[16, 16], with the rows of b from `n_rows` on taken as zero.
extern "C" __global__ void __launch_bounds__(32) multiply(const u16* a, const u16* b, float* c, int n_rows) {
  wait_for_previous_kernel();
  __shared__ __align__(16) u16 left[256];
  u16* right = dynamic_shared<u16>();
  const int lane = threadIdx.x, corner = lane % 16 * 16 + lane / 16 * 8;
  ((uint4*)left)[lane] = load_streaming<uint4>(a + 8 * lane);
  copy_async16(right + 8 * lane, b + 8 * lane, lane / 2 < n_rows);
  commit_copies();
  wait_copies<0>();
  __syncwarp();
  u32 x[4], y[4];
  ldmatrix4(x, left + corner);
  ldmatrix4_transposed(y, right + corner);
  UNROLL for (int n = 0; n < 2; n++) {
    float sums[4] = {};
    mma(sums, x[0], x[1], x[2], x[3], y[2 * n], y[2 * n + 1]);
    UNROLL for (int i = 0; i < 4; i++) c[(lane / 4 + i / 2 * 8) * 16 + 8 * n + lane % 4 * 2 + i % 2] = sums[i];
  }
}

// A block's sum, maximum and count of positive values. The warps beyond `n` values leave at once.
extern "C" __global__ void summarize(const int* values, int* out, int n) {
  wait_for_previous_kernel();
  if (threadIdx.x >= n) return;
  __shared__ int sums[32], tops[32];
  const int value = values[blockIdx.x * n + threadIdx.x], sum = warp_sum(value), top = warp_max(value);
  const u32 positive = __ballot_sync(~0u, value > 0);
  out += 3 * blockIdx.x;
  atomicAdd(out + 2, int(positive >> threadIdx.x % 32 & 1));
  if (threadIdx.x % 32 == 5) sums[threadIdx.x / 32] = sum, tops[threadIdx.x / 32] = top;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 0; warp < n / 32; warp++) out[0] += sums[warp], out[1] = max(out[1], tops[warp]);
}

extern "C" __global__ void shuffles(i64* out) {
  wait_for_previous_kernel();
  const u64 mine = (u64)threadIdx.x << 40;
  out += 3 * threadIdx.x;
  out[0] = shfl(mine, 7) >> 40, out[1] = shfl_xor(mine, 9) >> 40, out[2] = __shfl_up_sync(~0u, mine, 3) >> 40;
}

extern "C" __global__ void reverse(int* values, int n) {
  wait_for_previous_kernel();
  __shared__ int fixed[1024];
  int* staged = dynamic_shared<int>();
  for (int i = threadIdx.x; i < n; i += blockDim.x) (i < 1024 ? fixed[i] : staged[i - 1024]) = values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) values[n - 1 - i] = i < 1024 ? fixed[i] : staged[i - 1024];
}
