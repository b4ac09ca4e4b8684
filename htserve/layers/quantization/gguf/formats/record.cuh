// What every format shares. A tile is 16 rows x 256 columns, in exactly the bytes of its GGUF blocks.
// Lane (g = lane / 4, t = lane % 4) owns columns 64 t .. 64 t + 63 of rows g and g + 8, called h = 0 and 1, and its
// bits of them are its *record*.
//
// A format is a Record with three functions:
//   pack(row, h, t)          adds the lane's share of row h, given that row's 256 columns as GGUF blocks
//   scales()                 decodes what the record's weights share; the whole warp calls it together
//   decode(scales, h, j, w)  gives columns 8 j .. 8 j + 7 of the lane's row h as four fp16 pairs
// Decoding runs in unrolled loops, so every position in a record is a constant by the time it is compiled.
#pragma once
#include "cuda/prelude.cuh"

DEV constexpr u32 twice(u32 half) { return half * 0x00010001u; }
DEV constexpr u32 power_of_2(int exponent) { return twice((15 + exponent) << 10); }
DEV constexpr u32 ones(int width) { return (1u << width) - 1; }

// Bits masked into the mantissa of a power of two are an exact integer-to-half conversion, once that power is taken off
// again. This is the pair of halves in which mantissa bit `unit` counts 1.
DEV constexpr u32 magic(int unit) { return power_of_2(10 - unit); }

// The `width`-bit integers at bit `at` of both halves of a word, less `bias`, as halves.
DEV u32 integers(u32 word, int at, int width, int bias) {
  if (at + width > 10) word >>= 6, at -= 6;
  return hsub(and_or(word, twice(ones(width) << at), magic(at)), magic(at) | twice(bias << at));
}

// Bytes 2 p and 2 p + 1 of a word, less `bias`, as halves.
DEV u32 byte_integers(u32 word, int p, int bias) {
  return hsub(prmt(word, magic(0), p ? 0x5352 : 0x5150), magic(0) | twice(bias));
}

// ---- Reading GGUF blocks ----

DEV u32 bits_at(const u8* bytes, int bit, int width) {  // little-endian, at most 16 bits
  u32 value = 0;
  for (int i = (bit + width - 1) / 8; i >= bit / 8; i--) value = value << 8 | bytes[i];
  return value >> bit % 8 & ones(width);
}

DEV u32 half_at(const u8* bytes) { return bytes[0] | bytes[1] << 8; }

// Value i of GGUF's usual packing: RUN values fill the low bits of RUN bytes, the next RUN the bits above, and so on.
template <int RUN, int WIDTH> DEV u32 plane(const u8* bytes, int i) {
  constexpr int PER_BYTE = 8 / WIDTH;
  return bytes[i / (RUN * PER_BYTE) * RUN + i % RUN] >> i / RUN % PER_BYTE * WIDTH & ones(WIDTH);
}

// ---- Records ----

struct Scales {  // for each 16 of the lane's columns, a pair of halves: row 0's, then row 1's
  u32 scale[4], offset[4];
  u32 gain;  // if the format HAS_GAIN: for either row, a power of two that multiplies its shrunk weights in this tile
};

// In memory the 32 records are interleaved in pieces of 16 bytes, then 8, 4, 2 and 1, so each load is contiguous.
template <int ROW_BYTES_> struct Record {
  static constexpr int ROW_BYTES = ROW_BYTES_, TILE_BYTES = 16 * ROW_BYTES, BYTES = ROW_BYTES / 2;
  static constexpr int LAST_BYTE = 8 * BYTES - 8;
  static constexpr int SHRINK = 1;  // or else shrunk_scales() and decode_shrunk() give weights / SHRINK, faster
  static constexpr bool HAS_GAIN = false;
  static constexpr bool CROWDS_L1 = false;  // with lookups, so that even a load that repeats another lane's costs time
  u32 word[BYTES / 4 + BYTES % 4 / 2 + BYTES % 2];  // the 2-byte and the 1-byte piece get a word each

  static DEV void prepare() {}  // called by the whole block, before any decoding

  DEV void load(const u8* tile, int lane) {
    UNROLL for (int i = 0; i < BYTES / 16; i++) {
      const uint4 v = load_streaming<uint4>(tile + 512 * i + 16 * lane);
      word[4 * i] = v.x, word[4 * i + 1] = v.y, word[4 * i + 2] = v.z, word[4 * i + 3] = v.w;
    }
    if constexpr (BYTES & 8) {
      const uint2 v = load_streaming<uint2>(tile + piece(8, lane));
      word[BYTES / 16 * 4] = v.x, word[BYTES / 16 * 4 + 1] = v.y;
    }
    if constexpr (BYTES & 4) word[BYTES / 8 * 2] = load_streaming<u32>(tile + piece(4, lane));
    if constexpr (BYTES & 2) word[BYTES / 4] = load_streaming_narrow<2>(tile + piece(2, lane));
    if constexpr (BYTES & 1) word[place(LAST_BYTE) / 32] = load_streaming_narrow<1>(tile + piece(1, lane));
  }

  DEV void store(u8* tile, int lane) const {
    for (int i = 0; i < BYTES / 16; i++)
      reinterpret_cast<uint4*>(tile)[32 * i + lane] =
          make_uint4(word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]);
    for (int size = 8, byte = BYTES / 16 * 16; size; size /= 2)
      for (int i = 0; i < (BYTES & size); i++) tile[piece(size, lane) + i] = get(8 * byte++, 8);
  }

  DEV void put(int bit, int width, u32 value) {
    bit = place(bit);
    word[bit / 32] |= value << bit % 32;
    if (bit % 32 + width > 32) word[bit / 32 + 1] |= value >> (32 - bit % 32);
  }

  DEV u32 get(int bit, int width, int at = 0) const {  // moved to bit `at`
    const int i = place(bit) / 32, down = place(bit) % 32 - at;
    if (down + at + width > 32) return __funnelshift_r(word[i], word[i + 1], down) & ones(width) << at;
    return (down < 0 ? word[i] << -down : word[i] >> down) & ones(width) << at;
  }

  // A list of fields from `bit` on, in which each has a value for either row.
  DEV void put_field(int bit, int width, int i, int h, u32 value) { put(bit + (2 * i + h) * width, width, value); }

  DEV u32 fields(int bit, int width, int i) const {  // row 0's in the low half
    bit += 2 * i * width;
    if (width == 16) return word[bit / 32];
    if (width <= 5) return get(bit, 2 * width) * (1 + (1 << (16 - width))) & twice(ones(width));  // two copies
    return get(bit, width) | get(bit + width, width) << 16;
  }

  DEV u32 integer_fields(int bit, int width, int i, int bias) const {  // those of 4 bits start a byte, and of 8 a word
    if (width == 8) return byte_integers(word[bit / 32 + i / 2], i % 2, bias);
    if (width == 4) {  // a byte goes to both halves, where either keeps its nibble in place
      const int at = place(bit + 8 * i);
      const u32 bytes = prmt(word[at / 32], 0, at % 32 / 8 * 0x0101), units = magic(0) >> 16 | magic(4) << 16;
      return hsub(and_or(bytes, 0x00f0000f, units), units | bias << 20 | bias);
    }
    return hsub(fields(bit, width, i) | magic(0), magic(0) | twice(bias));
  }

  // A row's fp16 factor is needed by four lanes. The two rows' four bytes are kept one in each of them.
  DEV void put_shared(int h, int t, u32 half, int bit = LAST_BYTE) {
    if (t / 2 == h) put(bit, 8, half >> t % 2 * 8 & 255);
  }

  DEV u32 shared(int bit = LAST_BYTE) const {
    u32 pair = get(bit, 8) << threadIdx.x % 4 * 8;
    pair |= shfl_xor(pair, 1);
    return pair | shfl_xor(pair, 2);
  }

 private:
  static DEV constexpr int piece(int size, int lane) { return BYTES / (2 * size) * 64 * size + size * lane; }
  static DEV constexpr int place(int bit) { return BYTES % 4 == 3 && bit >= LAST_BYTE ? bit + 16 : bit; }
};
