// The device's view of stack.py.
#pragma once
#include "layers/quantization/gguf/activations.cuh"
#include "layers/quantization/gguf/tiles.cuh"

struct Stack {
  const u8* tiles;
  i64 matrix_bytes;
  int type;           // its place in TYPES
  int height, width;  // of one matrix, in tiles

  template <class Format> DEV const u8* tile(int matrix, int row, int column) const {
    return tiles + matrix * matrix_bytes + (i64)(row * width + column) * Format::TILE_BYTES;
  }

  // The stack as far as one matrix goes, which lies at addresses[matrix] if there are any: see moe/cache.py.
  DEV Stack relocated(const u64* addresses, int matrix) const {
    if (!addresses || matrix < 0) return *this;
    return {reinterpret_cast<const u8*>(__ldcg(addresses + matrix)), 0, type, height, width};
  }
};

#define STACK_PARAMETERS(w) const u8 *w##_tiles, i64 w##_bytes, int w##_type, int w##_height, int w##_width
#define STACK(w) Stack{w##_tiles, w##_bytes, w##_type, w##_height, w##_width}

// A warp calls body(tile, i) for `count` tiles that lie `step` tiles apart, and loads each while it works on the last.
template <class Format, class Body> DEV void for_each_tile(const u8* first, int step, int count, Body body) {
  Format tile[1], coming;
  if (count > 0) coming.load(first, threadIdx.x % 32);
  NO_UNROLL for (int i = 0; i < count; i++) {
    tile[0] = coming;
    if (i + 1 < count) coming.load(first += step * Format::TILE_BYTES, threadIdx.x % 32);
    body(tile, i);
  }
}

// A value of a C fragment that its warp has stored as float4 [32]: see mma().
struct Cell {
  int row, token;

  DEV float in(const float4 (&fragment)[32]) const {
    return reinterpret_cast<const float*>(fragment)[row % 8 * 16 + token / 2 * 4 + row / 8 * 2 + token % 2];
  }
};
