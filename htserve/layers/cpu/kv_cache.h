// Where a cached row lies, and how it is stored: see layers/kv_cache.py, kv_ring.py and kv_quants.py.
#pragma once
#include "layers/cpu/rows.h"

constexpr int KV_BLOCK = 32;
constexpr int MAX_ROW_VALUES = 1024;  // a key and a value of the longest heads

#define CACHE_PARAMETERS Tensor<u8, 4> rows, Tensor<int, 2> page_tables, Tensor<int> shape, Tensor<u8, 3> fresh
#define CACHE Cache{rows, page_tables, fresh, load<Cache::Shape>(shape.data)}

// The Walsh-Hadamard transform of a block, which is its own inverse.
INLINE void hadamard(Floats& low, Floats& high) {
  const auto within = [](Floats x) INLINED {
    const auto butterfly = [&](int distance, Floats other) INLINED { x = (LANE & distance) != 0 ? other - x : other + x; };
    butterfly(1, x.s1032547698badcfe), butterfly(2, x.s23016745ab89efcd);
    butterfly(4, x.s45670123cdef89ab), butterfly(8, x.s89abcdef01234567);
    return x * 0.176776695f;
  };
  const Floats a = within(low), b = within(high);
  low = a + b, high = a - b;
}

struct Cache {
  struct Shape {  // as attention.py lists it
    int n_values, bits, hadamard, ring, page_tokens, share_start;
  };

  Tensor<u8, 4> rows;  // [pages or slots, KV heads, tokens, bytes]
  Tensor<int, 2> page_tables;
  Tensor<u8, 3> fresh;
  Shape shape;

  int n_heads() const { return rows.shape[1]; }

  // Null if another rank caches that position.
  INLINE u8* row(const SeqSpan& seq, int head, int position) const {
    const int place = position % shape.page_tokens - shape.share_start;
    if (place < 0 || place >= rows.shape[2]) return nullptr;
    if (fresh && position >= seq.position) return fresh[seq.first_row + position - seq.position][head];
    return rows[shape.ring ? seq.slot : page_tables[seq.req_index][position / shape.page_tokens]][head][place];
  }

  void encode(const float* values, u8* row) const {
    for (int c = 0; c < shape.n_values; c += KV_BLOCK) {
      Floats low = load(values + c), high = load(values + c + LANES);
      if (shape.bits == 16) {
        store(row + 2 * c, narrow(low)), store(row + 2 * (c + LANES), narrow(high));
        continue;
      }
      if (shape.hadamard) hadamard(low, high);
      const float scale = shape.bits == 8 ? pack8(low, high, row + c) : pack4(low, high, row + c / 2);
      store(row + scale_at(c), narrow(scale));
    }
  }

  INLINE void decode(const u8* row, float* values) const {
    if (shape.bits == 16) {
      for (int c = 0; c < shape.n_values; c += LANES) store(values + c, widen(load<Halves>(row + 2 * c)));
      return;
    }
    for (int c = 0; c < shape.n_values; c += KV_BLOCK) {
      const auto quants = [&](int at) INLINED { return convert<Ints>(load<Vector<i8>>(row + at)); };
      const float scale = widen(load<u16>(row + scale_at(c)));
      Floats low = scale * convert<Floats>(shape.bits == 8 ? quants(c) : (quants(c / 2) & 15) - 8);
      Floats high = scale * convert<Floats>(shape.bits == 8 ? quants(c + LANES) : (quants(c / 2) >> 4 & 15) - 8);
      if (shape.hadamard) hadamard(low, high);
      store(values + c, low), store(values + c + LANES, high);
    }
  }

 private:
  int scale_at(int column) const { return shape.n_values * shape.bits / 8 + column / KV_BLOCK * 2; }

  static float pack8(Floats low, Floats high, u8* quants) {
    const float scale = max_lanes(max(abs(low), abs(high))) / 127;
    const auto pack = [&](Floats x) { return convert<Vector<i8>>(scale ? round(x / scale) : Ints(0)); };
    store(quants, pack(low)), store(quants + LANES, pack(high));
    return scale;
  }

  static float pack4(Floats low, Floats high, u8* quants) {
    float peak = 0;
    for (int i = 0; i < KV_BLOCK; i++)
      if (const float x = i < LANES ? low[i] : high[i - LANES]; __builtin_fabsf(x) > __builtin_fabsf(peak)) peak = x;
    const float scale = peak / -8, inverse = scale ? 1 / scale : 0;
    const auto pack = [&](Floats x) { return min(convert<Ints>(x * inverse + 8.5f), Ints(15)); };
    store(quants, convert<Vector<u8>>(pack(low) | pack(high) << 4));
    return scale;
  }
};
