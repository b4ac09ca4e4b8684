// The types whose weight is scale * (code - BIAS), plus an offset if AFFINE.
#pragma once
#include "layers/quantization/gguf/formats/record.cuh"

// Codes lie in pairs, one in each half of a word, in the order of their use. Every BITS words hold 16 pairs: as many as
// fit whole in each word, and the others strung through the SPARE bits at the words' tops.
template <int ROW_BYTES, int BITS, int BIAS, bool AFFINE = false> struct Integers : Record<ROW_BYTES> {
  using Record<ROW_BYTES>::word;
  static constexpr int WHOLE = 16 / BITS, SPARE = 16 % BITS;
  static constexpr int META = 128 * BITS;  // the first bit after the codes

  template <class Code> DEV void put_codes(int h, int t, Code code_of_column) {
    NO_UNROLL for (int c = 0; c < 64; c++) {
      const u32 code = code_of_column(64 * t + c);
      const int pair = c / 8 * 8 + 4 * h + c % 8 / 2, i = pair % 16, first = pair / 16 * BITS * 32 + c % 2 * 16;
      if (i < WHOLE * BITS) this->put(first + i / WHOLE * 32 + i % WHOLE * BITS, BITS, code);
      else if constexpr (SPARE > 0)
        for (int bit = 0, at = (i - WHOLE * BITS) * BITS; bit < BITS; bit++, at++)
          this->put(first + at / SPARE * 32 + 16 - SPARE + at % SPARE, 1, code >> bit & 1);
    }
  }

  DEV u32 codes(int pair) const {
    const int i = pair % 16, first = pair / 16 * BITS;
    if (i < WHOLE * BITS) return integers(word[first + i / WHOLE], i % WHOLE * BITS, BITS, BIAS);
    constexpr int UNIT = 10 - BITS;
    const int start = (i - WHOLE * BITS) * BITS;
    u32 joined = magic(UNIT);
    UNROLL for (int k = 0; k < BITS; k++) {
      const int from = max(start, k * SPARE), to = min(start + BITS, (k + 1) * SPARE), at = UNIT + from - start;
      if (from < to)
        joined = and_or(word[first + k] >> (16 - (k + 1) * SPARE + from - at), twice(ones(to - from) << at), joined);
    }
    return hsub(joined, magic(UNIT) | twice(BIAS << UNIT));
  }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    UNROLL for (int p = 0; p < 4; p++) {
      const u32 code = codes(8 * j + 4 * h + p), scale = both(s.scale[j / 2], h);
      w[p] = AFFINE ? hfma(code, scale, both(s.offset[j / 2], h)) : hmul(code, scale);
    }
  }
};

// ---- Blocks of 32 that start with an fp16 scale, and an fp16 offset if AFFINE ----

template <int BITS, bool AFFINE,
          class Base = Integers<32 * BITS + 16 + 16 * AFFINE, BITS, AFFINE ? 0 : 1 << (BITS - 1), AFFINE>>
struct Blocks32 : Base {
  static constexpr int BLOCK = Base::ROW_BYTES / 8, HEAD = 2 + 2 * AFFINE, META = 128 * BITS;

  static DEV u32 code(const u8* codes, int i) {
    if (BITS == 4) return plane<16, 4>(codes, i);
    if (BITS == 5) return plane<16, 4>(codes + 4, i) | plane<1, 1>(codes, i) << 4;
    return codes[i] ^ 128;
  }

  DEV void pack(const u8* row, int h, int t) {
    this->put_codes(h, t, [&](int c) { return code(row + c / 32 * BLOCK + HEAD, c % 32); });
    for (int i = 0; i < HEAD; i++) this->put_field(META, 16, i, h, half_at(row + (2 * t + i % 2) * BLOCK + i / 2 * 2));
  }

  DEV Scales scales() const {
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) {
      s.scale[i] = this->fields(META, 16, i / 2);
      if constexpr (AFFINE) s.offset[i] = this->fields(META, 16, 2 + i / 2);
    }
    return s;
  }
};

using Q4_0 = Blocks32<4, false>;
using Q4_1 = Blocks32<4, true>;
using Q5_0 = Blocks32<5, false>;
using Q5_1 = Blocks32<5, true>;
using Q8_0 = Blocks32<8, false>;

// ---- Blocks of 256, in which small integers scale an fp16 `d`, and `dmin` if there are offsets ----

struct Q2_K : Integers<84, 2, 0, true> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<32, 2>(row + 16, c); });
    for (int i = 0; i < 4; i++) put_field(META, 8, i, h, row[4 * t + i]);
    put_shared(h, t, half_at(row + 80), LAST_BYTE - 8);
    put_shared(h, t, half_at(row + 82) ^ 0x8000);
  }

  DEV Scales scales() const {
    const u32 d = shared(LAST_BYTE - 8), minus_dmin = shared();
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 nibbles = prmt(word[META / 32 + i / 2], 0, i % 2 ? 0x4342 : 0x4140);
      s.scale[i] = hmul(integers(nibbles, 0, 4, 0), d), s.offset[i] = hmul(integers(nibbles, 4, 4, 0), minus_dmin);
    }
    return s;
  }
};

struct Q3_K : Integers<110, 3, 4> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<32, 2>(row + 32, c) | plane<32, 1>(row, c) << 2; });
    for (int i = 0; i < 4; i++)
      put_field(META, 6, i, h, plane<8, 4>(row + 96, 4 * t + i) | plane<4, 2>(row + 104, 4 * t + i) << 4);
    put_shared(h, t, half_at(row + 108));
  }

  DEV Scales scales() const {
    const u32 d = shared();
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = hmul(integer_fields(META, 6, i, 32), d);
    return s;
  }
};

// Each half of the two last words serves one row. It has the lane's two scales and two minimums, of 6 bits each, and at
// the top one of the four bytes of (d, -dmin).
template <int BITS> struct WithMinimums : Integers<32 * BITS + 16, BITS, 0, true> {
  static constexpr int FIRST = 4 * BITS, SECOND = FIRST + 1;

  static DEV u32 six_bits(const u8* packed, int block, int is_minimum) {
    const u32 low = packed[4 * is_minimum + block % 4];
    return block < 4 ? low & 63 : (packed[4 + block] >> 4 * is_minimum & 15) | low >> 6 << 4;
  }

  DEV void pack(const u8* row, int h, int t) {
    this->put_codes(h, t, [&](int c) {
      return BITS == 4 ? plane<32, 4>(row + 16, c) : plane<32, 4>(row + 48, c) | plane<32, 1>(row + 16, c) << 4;
    });
    u32 six[4];
    for (int i = 0; i < 4; i++) six[i] = six_bits(row + 4, 2 * t + i % 2, i / 2);
    this->word[FIRST] |= (six[0] | six[1] << 6 | (six[3] & 15) << 12) << 16 * h;
    this->word[SECOND] |= (six[2] | six[3] >> 4 << 6 | (row[t] ^ (t == 3 ? 128u : 0u)) << 8) << 16 * h;
  }

  DEV Scales scales() const {
    const u32 first = this->word[FIRST], second = this->word[SECOND];
    const u32 split = hsub(and_or(first >> 10, 0x003c003c, and_or(second, 0x00c000c0, magic(2))), magic(2));
    const u32 six[4] = {integers(first, 0, 6, 0), integers(first, 6, 6, 0), integers(second, 0, 6, 0), split};
    const int quad = threadIdx.x & 28;
    const u32 d = prmt(shfl(second, quad), shfl(second, quad + 1), 0x7351);
    const u32 minus_dmin = prmt(shfl(second, quad + 2), shfl(second, quad + 3), 0x7351);
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = hmul(six[i / 2], d), s.offset[i] = hmul(six[2 + i / 2], minus_dmin);
    return s;
  }
};

using Q5_K = WithMinimums<5>;

// The commonest type can save half of its fp16 arithmetic. A code at bit 3 or 7 of a half, with nothing else set, is
// a subnormal number, so it needs no conversion if the scale makes up for its smallness. Such scales fit in fp16 only
// for weights that are SHRINK times too small, and only while a block's 32 weights span less than 60.
struct Q4_K : WithMinimums<4> {
  static constexpr int SHRINK = 128;

  DEV void pack(const u8* row, int h, int t) {
    WithMinimums::pack(row, h, t);
    if (h == 1)
      for (int i = 0; i < FIRST; i++) word[i] = word[i] << 3 | word[i] >> 29;
  }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    const u32 codes = word[2 * j + h] >> 3 | word[2 * j + h] << 29;
    UNROLL for (int p = 0; p < 4; p++)
      w[p] = hfma(integers(codes, 4 * p, 4, 0), both(s.scale[j / 2], h), both(s.offset[j / 2], h));
  }

  DEV Scales shrunk_scales() const {  // for each 32 columns, one for the codes at bit 3 and one for those at bit 7
    Scales s = scales();
    UNROLL for (int i = 0; i < 4; i++)
      s.scale[i] = hmul(s.scale[i], power_of_2(i % 2 ? 10 : 14)), s.offset[i] = hmul(s.offset[i], power_of_2(-7));
    return s;
  }

  DEV bool overflows() const {
    const Scales s = shrunk_scales();
    const auto infinite = [](u32 pair) { return ((pair & 0x7c007c00) + 0x04000400) & 0x80008000; };
    return infinite(s.scale[0]) || infinite(s.scale[2]);
  }

  DEV void decode_shrunk(const Scales& s, int h, int j, u32 (&w)[4]) const {
    UNROLL for (int p = 0; p < 4; p++) {
      const u32 codes = p < 2 ? word[2 * j + h] : prmt(word[2 * j + h], 0, 0x0321);
      w[p] = hfma(codes & twice(p % 2 ? 0x780 : 0x78), both(s.scale[j / 4 * 2 + p % 2], h), both(s.offset[j / 2], h));
    }
  }
};

struct Q6_K : Integers<210, 6, 32> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<64, 4>(row, c) | plane<32, 2>(row + 128, c) << 4; });
    for (int i = 0; i < 4; i++) put_field(META, 8, i, h, row[192 + 4 * t + i] ^ 128);
    put_shared(h, t, half_at(row + 208));
  }

  DEV Scales scales() const {
    const u32 d = shared();
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = hmul(integer_fields(META, 8, i, 128), d);
    return s;
  }
};

// ---- One or two bits, after an fp16 scale ----

struct Q1_0 : Integers<36, 1, 0, true> {  // blocks of 128 signs
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<1, 1>(row + c / 128 * 18 + 2, c % 128); });
    put_shared(h, t, half_at(row), LAST_BYTE - 8);
    put_shared(h, t, half_at(row + 18));
  }

  DEV Scales scales() const {
    const u32 first = shared(LAST_BYTE - 8), second = shared(), d = threadIdx.x % 4 < 2 ? first : second;
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = hmul(d, power_of_2(1)), s.offset[i] = d ^ twice(0x8000);
    return s;
  }
};

struct Q2_0 : Integers<72, 2, 1> {  // blocks of 64
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<1, 2>(row + 18 * t + 2, c % 64); });
    put_field(META, 16, 0, h, half_at(row + 18 * t));
  }

  DEV Scales scales() const {
    const u32 d = fields(META, 16, 0);
    return {{d, d, d, d}, {}};
  }
};

// ---- Ternary: blocks of 256 with one scale ----

struct TQ2_0 : Integers<66, 2, 1> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<32, 2>(row, c); });
    put_shared(h, t, half_at(row + 64));
  }

  DEV Scales scales() const {
    const u32 d = shared();
    return {{d, d, d, d}, {}};
  }
};

// A byte is a fraction of 256 whose first five base-3 digits are codes. Two neighbouring bytes hold five pairs.
struct TQ1_0 : Record<54> {
  static DEV constexpr u32 power_of_3(int n) { return n == 0 ? 1 : n == 1 ? 3 : n == 2 ? 9 : n == 3 ? 27 : 81; }

  static DEV u32 code(const u8* row, int c) {
    const int run = c < 160 ? 32 : c < 240 ? 16 : 4, first = c < 160 ? 0 : c < 240 ? 32 : 48, i = c - 5 * first;
    return (row[first + i % run] * power_of_3(i / run) & 255) * 3 >> 8;
  }

  const u8* upper_row;

  DEV void pack(const u8* row, int h, int t) {
    put_shared(h, t, half_at(row + 52));
    if (h == 0) upper_row = row;  // a byte mixes both rows
    else
      NO_UNROLL for (int byte = 0; byte < 26; byte++) {
        u32 digits = 0;
        for (int pair = byte / 2 * 5; pair < byte / 2 * 5 + 5; pair++) {
          const int c = 64 * t + pair / 8 * 8 + pair % 4 * 2 + byte % 2;
          digits = 3 * digits + (pair < 64 ? code(pair / 4 % 2 ? row : upper_row, c) : 0);
        }
        put(8 * byte, 8, (digits * 256 + 242) / 243);
      }
  }

  DEV Scales scales() const { return {{shared()}, {}}; }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    UNROLL for (int p = 0; p < 4; p++) {
      const int pair = 8 * j + 4 * h + p;
      u32 fraction = prmt(word[pair / 10], 0, pair / 5 % 2 ? 0x4342 : 0x4140);
      UNROLL for (int digit = 0; digit < 4; digit++)
        if (digit < pair % 5) fraction = fraction * 3 & 0x00ff00ff;
      w[p] = hmul(integers(fraction * 3, 8, 2, 1), both(s.scale[0], h));
    }
  }
};
