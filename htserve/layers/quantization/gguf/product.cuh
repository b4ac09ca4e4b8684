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

#define PRODUCT_PARAMETERS                                                                             \
  void *y, int y_columns, int n_tokens, int gated, SCALING_PARAMETERS, const float *bias, float *stream, \
      int stream_stride, const float *norm, u64 *y_squares, u64 *n_saturated
#define PRODUCT Product{y, y_columns, n_tokens, SCALING, bias, stream, stream_stride, norm, y_squares, n_saturated}

// `y` is fp32 [n_tokens, columns], or tiled activations if the product is gated, or is added to a `stream` and normed:
// see TiledLinear.add_and_norm.
struct Product {
  void* y;
  int columns, n_tokens;
  Scaling x;
  const float* bias;  // only with a stream
  float* stream;
  int stream_stride;
  const float* norm;
  u64 *y_squares, *n_saturated;

  // Fetches what a Destination will read.
  DEV void prefetch(int place, int group) const {
    const int token = min(8 * group + int(threadIdx.x % 8), n_tokens - 1), row = 16 * place + threadIdx.x % 16 / 8 * 8;
    if (x.squares) prefetch_l1(x.squares + token);
    if (stream) prefetch_l1(threadIdx.x % 32 < 16 ? stream + token * stream_stride + row : norm + row);
  }
};

// Where a warp stores one C fragment: a row of tiles times a group of 8 tokens. A lane holds a row and the one 8 below,
// of a token and the next. The next kernel waits for the last store, so all that needs no sum is done on construction.
class Destination {
  const Product product;
  const int row, token;
  const bool has_first, has_second;
  float2 scales, gains = {};  // of the tokens, and of the rows
  float4 before = {};
  float* floats;
  u16* halves;

 public:
  DEV Destination(const Product& p, int place, int group)
      : product(p), row(16 * place + threadIdx.x % 32 / 4), token(8 * group + threadIdx.x % 4 * 2),
        has_first(token < p.n_tokens), has_second(token + 1 < p.n_tokens) {
    const int first = min(token, p.n_tokens - 1), second = min(token + 1, p.n_tokens - 1);
    scales = make_float2(p.x.of(first), p.x.of(second));
    halves = static_cast<u16*>(p.y) + activation_index(p.columns, 1, token, row);
    floats = static_cast<float*>(p.y) + (i64)token * p.columns + row;
    if (!p.stream) return;
    floats = p.stream + first * p.stream_stride + row;
    const float* next = p.stream + second * p.stream_stride + row;
    before = make_float4(floats[0], next[0], floats[8], next[8]);
    gains = make_float2(p.norm[row] / NORM_HEADROOM, p.norm[row + 8] / NORM_HEADROOM);
    if (p.bias) before = before + make_float4(p.bias[row], p.bias[row], p.bias[row + 8], p.bias[row + 8]);
  }

  DEV void store(float4 sum) const {
    const float4 v = make_float4(fmaf(scales.x, sum.x, before.x), fmaf(scales.y, sum.y, before.y),
                                 fmaf(scales.x, sum.z, before.z), fmaf(scales.y, sum.w, before.w));
    float* next = floats + (product.stream ? product.stream_stride : product.columns);
    if (has_first) floats[0] = v.x, floats[8] = v.z;
    if (has_second) next[0] = v.y, next[8] = v.w;
    if (!product.stream) return;

    // The lanes of even rows sum the first token's squares, and the others the second's.
    const float squares[2] = {fmaf(v.x, v.x, v.z * v.z), fmaf(v.y, v.y, v.w * v.w)};
    const bool odd = row % 2;
    float total = (odd ? squares[1] : squares[0]) + shfl_xor(odd ? squares[0] : squares[1], 4);
    total += shfl_xor(total, 8);
    total += shfl_xor(total, 16);
    if (row % 8 < 2 && (odd ? has_second : has_first)) add_squares(product.y_squares + token + odd, total);
    put(make_float4(gains.x * v.x, gains.x * v.y, gains.y * v.z, gains.y * v.w));
  }

  DEV void store_gated(float4 gate, float4 up) const {
    const auto unit = [](float scale, float gate, float up) { return GLU(scale * gate, scale * up) / GLU_HEADROOM; };
    put(make_float4(unit(scales.x, gate.x, up.x), unit(scales.y, gate.y, up.y), unit(scales.x, gate.z, up.z),
                    unit(scales.y, gate.w, up.w)));
  }

 private:
  DEV void put(float4 v) const {
    const int next = activation_index(256, 1, 1, 0), below = activation_index(256, 1, 0, 8);
    if (has_first) halves[0] = to_half(v.x), halves[below] = to_half(v.z);
    else v.x = v.z = 0;
    if (has_second) halves[next] = to_half(v.y), halves[next + below] = to_half(v.w);
    else v.y = v.w = 0;
    count_saturated(product.n_saturated, v.x, v.y, v.z, v.w);
  }
};
