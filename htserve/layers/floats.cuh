// Small fp32 helpers that the layers' kernels share.
#pragma once
#include "cuda/prelude.cuh"

DEV void load8(float (&v)[8], const float* p) {  // p is 16-byte aligned
  const float4 a = reinterpret_cast<const float4*>(p)[0], b = reinterpret_cast<const float4*>(p)[1];
  v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

DEV void save8(float* p, const float (&v)[8]) {
  reinterpret_cast<float4*>(p)[0] = make_float4(v[0], v[1], v[2], v[3]);
  reinterpret_cast<float4*>(p)[1] = make_float4(v[4], v[5], v[6], v[7]);
}

DEV float sum_of_squares(const float (&v)[8]) {
  float sum = 0;
  UNROLL for (int i = 0; i < 8; i++) sum = fmaf(v[i], v[i], sum);
  return sum;
}

DEV float element(float4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
DEV float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
DEV float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
DEV float2 times(float a, float2 v) { return make_float2(a * v.x, a * v.y); }
DEV float2 multiply_add(float a, float2 v, float2 sum) { return make_float2(fmaf(a, v.x, sum.x), fmaf(a, v.y, sum.y)); }
DEV float4 times(float a, float4 v) { return make_float4(a * v.x, a * v.y, a * v.z, a * v.w); }

DEV float4 multiply_add(float a, float4 v, float4 sum) {
  return make_float4(fmaf(a, v.x, sum.x), fmaf(a, v.y, sum.y), fmaf(a, v.z, sum.z), fmaf(a, v.w, sum.w));
}

// The sum over each aligned group of N lanes.
template <int N> DEV float lanes_sum(float value) {
  UNROLL for (int mask = N / 2; mask; mask /= 2) value += shfl_xor(value, mask);
  return value;
}

// Keys sort as their floats do, and 0 is below them all.
DEV u32 key_of(float value) {
  const u32 bits = __float_as_uint(value);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

DEV float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

DEV float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
DEV float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEV float silu(float x) { return __fdividef(x, 1.f + __expf(-x)); }
