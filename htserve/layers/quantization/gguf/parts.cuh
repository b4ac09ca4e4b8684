// A matrix of several parts, each in its own type, as a kernel's arguments: see TiledLinear.
#pragma once
#include "layers/quantization/gguf/tiles.cuh"

constexpr int MAX_PARTS = 6;

struct Part {
  const u8* tiles;
  int height;  // in tiles; 0 for a part that is not there
  int type;    // its place in TYPES
};

#define PART_PARAMETERS(i) const u8 *tiles##i, int height##i, int type##i
#define PARTS_PARAMETERS \
  PART_PARAMETERS(0), PART_PARAMETERS(1), PART_PARAMETERS(2), PART_PARAMETERS(3), PART_PARAMETERS(4), PART_PARAMETERS(5)
#define PART(i) Part{tiles##i, height##i, type##i}
#define PARTS {PART(0), PART(1), PART(2), PART(3), PART(4), PART(5)}

// N_ROWS neighbouring rows of tiles of one part: what a warp works on. Strips count through the parts in order, but in
// a gated product they alternate between the gate and the part that it gates.
template <int N_ROWS> struct Strip {
  Part part;
  int first;  // its first row of tiles, in the part
  int place;  // and in the product

  DEV Strip(const Part (&parts)[MAX_PARTS], int strip, bool gated)
      : part(parts[0]), first(strip * N_ROWS), place(first) {
    if (gated) {
      if (strip % 2) part = parts[1];
      place = first = strip / 2 * N_ROWS;
      return;
    }
    UNROLL for (int i = 1; i < MAX_PARTS; i++) {
      const int padded = (part.height + N_ROWS - 1) / N_ROWS * N_ROWS;
      if (first < padded || !parts[i].height) break;
      first -= padded, place -= padded - part.height, part = parts[i];
    }
  }

  DEV bool has(int r) const { return first + r < part.height; }

  // Where its r-th row starts, for a part `width` tiles wide. A row that the part lacks repeats the last one.
  template <class Format> DEV const u8* row(int r, int width) const {
    return part.tiles + (i64)(min(first + r, part.height - 1) * width) * Format::TILE_BYTES;
  }
};
