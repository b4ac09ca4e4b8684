// F16, BF16, F32 and FP8. They are multiplied as fp16, like every other type.
#pragma once
#include "layers/quantization/gguf/formats/record.cuh"

// A record would take 64 or 128 registers, and a kernel that mixes types has the registers of its largest. So a lane
// only notes where its record lies, has it brought to L2, and reads it piece by piece.
template <int WIDTH> struct Floats {
  static constexpr int ROW_BYTES = 256 * WIDTH, TILE_BYTES = 16 * ROW_BYTES, SHRINK = 1;
  static constexpr bool HAS_GAIN = false, CROWDS_L1 = false;
  const u8* source[2];  // when packing, the lane's share of each row; when decoding, its first piece

  static DEV void prepare() {}
  DEV void pack(const u8* row, int h, int t) { source[h] = row + 64 * WIDTH * t; }

  DEV void store(u8* tile, int lane) const {
    for (int i = 0; i < 8 * WIDTH; i++) {
      const int group = i / (WIDTH / 2), h = group % 2, from = group / 2 * (WIDTH / 2) + i % (WIDTH / 2);
      reinterpret_cast<uint4*>(tile)[32 * i + lane] = reinterpret_cast<const uint4*>(source[h])[from];
    }
  }

  DEV void load(const u8* tile, int lane) {
    source[0] = tile + 16 * lane;
    warp_prefetch_l2(tile, TILE_BYTES);
  }

  DEV Scales scales() const { return {}; }
  DEV uint4 piece(int i) const { return load_streaming<uint4>(source[0] + 512 * i); }
};

struct F16 : Floats<2> {
  DEV void decode(const Scales&, int h, int j, u32 (&w)[4]) const {
    const uint4 v = piece(2 * j + h);
    w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
  }
};

DEV u32 halves_of(u32 low, u32 high) { return pack(__uint_as_float(low), __uint_as_float(high)); }

struct BF16 : Floats<2> {
  DEV void decode(const Scales&, int h, int j, u32 (&w)[4]) const {
    const uint4 v = piece(2 * j + h);
    const u32 pairs[4] = {v.x, v.y, v.z, v.w};
    UNROLL for (int p = 0; p < 4; p++) w[p] = halves_of(pairs[p] << 16, pairs[p] & 0xffff0000);
  }
};

struct F32 : Floats<4> {
  DEV void decode(const Scales&, int h, int j, u32 (&w)[4]) const {
    UNROLL for (int i = 0; i < 2; i++) {
      const uint4 v = piece(4 * j + 2 * h + i);
      w[2 * i] = halves_of(v.x, v.y), w[2 * i + 1] = halves_of(v.z, v.w);
    }
  }
};

// Blocks of 32 that start with an fp16 of 256 times their tensor's scale: see scaled.py.
struct F8_E4M3_SCALED : Record<272> {
  static constexpr int META = 1024;

  DEV void pack(const u8* row, int h, int t) {
    const u8* blocks = row + 68 * t;
    NO_UNROLL for (int c = 0; c < 64; c++) put(c / 8 * 128 + 64 * h + c % 8 * 8, 8, blocks[c / 32 * 34 + 2 + c % 32]);
    for (int i = 0; i < 2; i++) put_field(META, 16, i, h, half_at(blocks + 34 * i));
  }

  DEV Scales scales() const {
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = fields(META, 16, i / 2);
    return s;
  }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {  // its bits, put in a half, give 1/256 of it
    UNROLL for (int p = 0; p < 4; p++) {
      const u32 high = prmt(word[4 * j + 2 * h + p / 2], 0, p % 2 ? 0x3424 : 0x1404);
      w[p] = hmul(and_or(high >> 1, twice(0x3f80), high & twice(0x8000)), both(s.scale[j / 2], h));
    }
  }
};
