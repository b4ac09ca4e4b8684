// Where a product goes, and the order of its sums.
//
// A matrix's columns of tiles are dealt out in turn to its slices, whose number depends only on its shape. A slice is
// one chain of tensor-core steps from zero, and the slices are then added from first to last. Every kernel keeps to
// that order, so neither the batch nor the choice of kernel changes a bit of a token's result.
#pragma once
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

enum { PREFETCH_NEVER, PREFETCH_ONCE, PREFETCH_ALWAYS };  // as in launches.py

DEV float4 fragment(const float (&sums)[4]) { return make_float4(sums[0], sums[1], sums[2], sums[3]); }
DEV float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

#define PRODUCT_PARAMETERS void *y, int y_columns, int n_tokens, int gated
#define PRODUCT Product{y, y_columns, n_tokens}

// fp32 [n_tokens, columns], or tiled activations if the product is gated. A warp stores one C fragment at a time: a row
// of tiles times a group of 8 tokens.
struct Product {
  void* y;
  int columns, n_tokens;

  DEV void store(int place, int group, float4 sum) const {
    const int lane = threadIdx.x % 32, token = 8 * group + lane % 4 * 2;
    float* out = static_cast<float*>(y) + (i64)token * columns + 16 * place + lane / 4;
    if (token < n_tokens) out[0] = sum.x, out[8] = sum.z;
    if (token + 1 < n_tokens) out[columns] = sum.y, out[columns + 8] = sum.w;
  }

  DEV void store_gated(int place, int group, float4 gate, float4 up) const {
    const int lane = threadIdx.x % 32, token = 8 * group + lane % 4 * 2;
    const auto put = [&](int token, int row, float value) {
      static_cast<u16*>(y)[activation_index(columns, 1, token, 16 * place + lane / 4 + row)] = to_half(value);
    };
    if (token < n_tokens) put(token, 0, silu(gate.x) * up.x), put(token, 8, silu(gate.z) * up.z);
    if (token + 1 < n_tokens) put(token + 1, 0, silu(gate.y) * up.y), put(token + 1, 8, silu(gate.w) * up.w);
  }
};
