// Where a product goes, and the order of its sums.
//
// Split-K in a fixed order: a matrix's columns of tiles go in turn to its slices, whose number depends only on its
// shape. A slice is one chain of tensor-core steps from zero, and the slices are added from first to last. Every kernel
// keeps to that order, so neither the batch nor the choice of kernel changes a bit of a token's result.
#pragma once
#include "layers/glu.cuh"
#include "layers/quantization/gguf/activations.cuh"

enum { PREFETCH_NEVER, PREFETCH_ONCE, PREFETCH_ALWAYS };  // as in launches.py

DEV float4 fragment(const float (&sums)[4]) { return make_float4(sums[0], sums[1], sums[2], sums[3]); }
DEV float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
DEV float4 operator*(float a, float4 b) { return make_float4(a * b.x, a * b.y, a * b.z, a * b.w); }

#define PRODUCT_PARAMETERS                                                                             \
  void *y, int y_columns, int n_tokens, int gated, SCALING_PARAMETERS, const float *bias, float *stream, \
      int stream_stride, const float *norm, u64 *y_squares, u64 *n_saturated
#define PRODUCT Product{y, y_columns, n_tokens, SCALING, bias, stream, stream_stride, norm, y_squares, n_saturated}

// A warp stores one C fragment at a time: a row of tiles times a group of 8 tokens. `y` is fp32 [n_tokens, columns], or
// tiled activations if the product is gated, or is added to a `stream` and normed: see TiledLinear.add_and_norm.
struct Product {
  void* y;
  int columns, n_tokens;
  Scaling x;
  const float* bias;  // only with a stream
  float* stream;
  int stream_stride;
  const float* norm;
  u64 *y_squares, *n_saturated;

  // Fetches what storing will read, since by then no other work is left to hide the wait.
  DEV void prefetch(int place, int group) const {
    const int token = min(8 * group + int(threadIdx.x % 8), n_tokens - 1), row = 16 * place + threadIdx.x % 16 / 8 * 8;
    if (x.squares) prefetch_l1(x.squares + token);
    if (bias) prefetch_l1(bias + row);
    if (stream) prefetch_l1(threadIdx.x % 32 < 16 ? stream + token * stream_stride + row : norm + row);
  }

  DEV void store(int place, int group, float4 sum) const {
    const int row = first_row(place), token = first_token(group);
    if (stream) return add_and_norm(row, token, x.scale * sum);
    sum = scaled(token, sum);
    float* out = static_cast<float*>(y) + (i64)token * columns + row;
    if (token < n_tokens) out[0] = sum.x, out[8] = sum.z;
    if (token + 1 < n_tokens) out[columns] = sum.y, out[columns + 8] = sum.w;
  }

  DEV void store_gated(int place, int group, float4 gate, float4 up) const {
    const int token = first_token(group);
    gate = scaled(token, gate), up = scaled(token, up);
    const float4 gated = make_float4(GLU(gate.x, up.x), GLU(gate.y, up.y), GLU(gate.z, up.z), GLU(gate.w, up.w));
    put(first_row(place), token, 1 / GLU_HEADROOM * gated);
  }

 private:
  // A lane holds this row and the one 8 below, of this token and the next.
  static DEV int first_row(int place) { return 16 * place + threadIdx.x % 32 / 4; }
  static DEV int first_token(int group) { return 8 * group + threadIdx.x % 4 * 2; }

  DEV float4 scaled(int token, float4 sum) const {
    if (!x.squares) return x.scale * sum;
    const float first = x.of(min(token, n_tokens - 1)), second = x.of(min(token + 1, n_tokens - 1));
    return make_float4(first * sum.x, second * sum.y, first * sum.z, second * sum.w);
  }

  DEV void put(int row, int token, float4 values) const {
    const auto put_token = [&](int token, float upper, float lower) {
      if (token >= n_tokens) return;
      u16* halves = static_cast<u16*>(y);
      halves[activation_index(columns, 1, token, row)] = to_half(upper);
      halves[activation_index(columns, 1, token, row + 8)] = to_half(lower);
      count_saturated(n_saturated, upper, lower);
    };
    put_token(token, values.x, values.z), put_token(token + 1, values.y, values.w);
  }

  DEV void add_and_norm(int row, int token, float4 sum) const {
    float* first = stream + min(token, n_tokens - 1) * stream_stride + row;
    float* second = stream + min(token + 1, n_tokens - 1) * stream_stride + row;
    const float upper = norm[row] / NORM_HEADROOM, lower = norm[row + 8] / NORM_HEADROOM;
    if (bias) sum = sum + make_float4(bias[row], bias[row], bias[row + 8], bias[row + 8]);
    const float4 v = make_float4(first[0], second[0], first[8], second[8]) + sum;
    if (token < n_tokens) first[0] = v.x, first[8] = v.z;
    if (token + 1 < n_tokens) second[0] = v.y, second[8] = v.w;
    put(row, token, make_float4(upper * v.x, upper * v.y, lower * v.z, lower * v.w));

    // The lanes of even rows sum the first token's squares, and the others the second's.
    const float squares[2] = {fmaf(v.x, v.x, v.z * v.z), fmaf(v.y, v.y, v.w * v.w)};
    const bool odd = row % 2;
    float total = (odd ? squares[1] : squares[0]) + shfl_xor(odd ? squares[0] : squares[1], 4);
    total += shfl_xor(total, 8);
    total += shfl_xor(total, 16);
    if (row % 8 < 2 && token + odd < n_tokens) add_squares(y_squares + token + odd, total);
  }
};
