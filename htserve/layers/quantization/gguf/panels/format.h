// What the matmul knows of a type, and the input that it hands to it.
#pragma once
#include "cpu/simd.h"

constexpr int GROUP = 32;    // columns
constexpr int STRIP = 4;     // the most panels that take a turn at the input together
constexpr int TOKEN_TILE = REGISTER_BYTES == 64 ? 8 : 4;  // tokens whose sums stay in registers

// A token's input comes in groups, as int8 for quantized weights. They lie [tile of tokens, group, token of the tile].
struct QuantizedGroup {
  int quads[GROUP / 4];
  float scale, sum, half_sums[2];  // the sums are of the values as quantized
};

struct FloatGroup {
  float values[GROUP];
};

struct Format {
  int block_columns, block_bytes, word_bytes;
  bool odd_last, floats;

  // Adds the products of some consecutive panels with the tokens to sums, [panel, token].
  void (*multiply)(const u8* panels, int n_panels, int n_groups, const void* x, int n_tokens, Floats* sums);
  // The weights of one block of a panel, a vector for each column.
  void (*dequantize)(const u8* block, Floats* weights);

  i64 panel_bytes(int n_columns) const { return i64(LANES) * block_bytes * ceil_div(n_columns, block_columns); }
};
