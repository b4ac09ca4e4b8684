// Each GGUF type's decoder. A *panel* is 16 rows whose GGUF blocks are interleaved word by word, so one load brings the
// same word of every row, and a decoder reads as if it had one block: each lane is a row.
//
// A decoder is a Block with three functions. A *quad* is four columns, and a *span* the columns that share a scale.
//   codes(quad)   their codes, a byte each: below 2^BITS, or signed if BITS is 8
//   scale(span)   weight = scale * (code - BIAS) + offset
//   offset(span)  only if AFFINE
// Decoding runs in unrolled loops, so every position is a constant by the time it is compiled.
#pragma once
#include "cpu/simd.h"

INLINE constexpr u32 each_byte(u32 byte) { return byte * 0x01010101; }
INLINE Words spread(Words four_bits) { return four_bits * 0x00204081 & each_byte(1); }  // one to each byte
INLINE Floats number(Words x) { return convert<Floats>(bit_cast<Ints>(x)); }
INLINE Floats half(Words x) { return widen(convert<Halves>(x)); }

// The 1 or 2 bytes that are left over from whole words are a block's first, or with ODD_LAST its last.
template <int COLUMNS_, int BYTES_, int BITS_, int SPAN_ = 32> struct Block {
  static constexpr int COLUMNS = COLUMNS_, BYTES = BYTES_, BITS = BITS_, SPAN = SPAN_, BIAS = 0, WORD_BYTES = 4;
  static constexpr bool AFFINE = false, ODD_LAST = false, FLOATS = false;
  const u8* data;

  template <class V> INLINE V field(int at) const { return load<V>(data + LANES * at); }
  INLINE Words word(int at) const { return field<Words>(at); }
  INLINE Floats half_at(int at) const { return widen(field<Halves>(at)); }  // for the odd bytes

  // Of the words from byte `at` on.
  INLINE Words bits(int at, int bit, int width) const { return word(at + bit / 32 * 4) >> bit % 32 & ((1 << width) - 1); }
  INLINE Words byte(int at, int i) const { return bits(at, 8 * i, 8); }

  // GGUF's usual packing: RUN values fill the low bits of RUN bytes, the next RUN the bits above, and so on.
  template <int RUN, int WIDTH> INLINE Words plane(int at, int quad, int to_bit = 0) const {
    const int i = 4 * quad, per_byte = 8 / WIDTH, from_bit = i / RUN % per_byte * WIDTH;
    const Words all = word(at + i / (RUN * per_byte) * RUN + i % RUN);
    const Words moved = from_bit > to_bit ? all >> (from_bit - to_bit) : all << (to_bit - from_bit);
    return moved & each_byte(((1 << WIDTH) - 1) << to_bit);
  }
};

// ---- Floats, which are multiplied as they are. Their "blocks" are padded with zeros. ----

template <int WIDTH> struct FloatBlock : Block<32, 32 * WIDTH, 0> {
  static constexpr int WORD_BYTES = WIDTH;
  static constexpr bool FLOATS = true;
};

struct F32 : FloatBlock<4> {
  INLINE Floats weights(int column) const { return field<Floats>(4 * column); }
};

struct F16 : FloatBlock<2> {
  INLINE Floats weights(int column) const { return half_at(2 * column); }
};

struct BF16 : FloatBlock<2> {
  INLINE Floats weights(int column) const { return bit_cast<Floats>(convert<Words>(field<Halves>(2 * column)) << 16); }
};

// The _SCALED types start with an fp16 of 256 times their tensor's scale: see scaled.py.
struct F8_E4M3_SCALED : Block<32, 34, 0> {
  static constexpr bool FLOATS = true;
  INLINE Floats weights(int column) const {  // its bits, put in a half, give 1/256 of its value
    return half_at(0) * half(bit_cast<Words>(field<Ints>(2 + column / 4 * 4) << (24 - column % 4 * 8) >> 17) & 0xbf80);
  }
};

// ---- Blocks of 32 ----

template <int BITS, bool AFFINE_> struct Block32 : Block<32, 4 * BITS + 2 + 2 * AFFINE_, BITS> {
  static constexpr bool AFFINE = AFFINE_;
  static constexpr int HEAD = 2 + 2 * AFFINE, BIAS = AFFINE || BITS == 8 ? 0 : 1 << (BITS - 1);

  INLINE Words codes(int quad) const {
    if (BITS == 4) return this->template plane<16, 4>(HEAD, quad);
    if (BITS == 5) return this->template plane<16, 4>(HEAD + 4, quad) | spread(this->bits(HEAD, 4 * quad, 4)) << 4;
    return this->word(HEAD + 4 * quad);
  }
  INLINE Floats scale(int) const { return AFFINE ? half(this->word(0)) : this->half_at(0); }
  INLINE Floats offset(int) const { return half(this->word(0) >> 16); }
};

using Q4_0 = Block32<4, false>;
using Q4_1 = Block32<4, true>;
using Q5_0 = Block32<5, false>;
using Q5_1 = Block32<5, true>;
using Q8_0 = Block32<8, false>;

// ---- Blocks of 256, in which small integers scale an fp16 `d`, and `dmin` if there are offsets ----

struct Q2_K : Block<256, 84, 2, 16> {
  static constexpr bool AFFINE = true;
  INLINE Words codes(int quad) const { return plane<32, 2>(16, quad); }
  INLINE Floats scale(int span) const { return half(word(80)) * number(bits(0, 8 * span, 4)); }
  INLINE Floats offset(int span) const { return -half(word(80) >> 16) * number(bits(0, 8 * span + 4, 4)); }
};

struct Q3_K : Block<256, 110, 3, 16> {
  static constexpr int BIAS = 4;
  static constexpr bool ODD_LAST = true;
  INLINE Words codes(int quad) const { return plane<32, 2>(32, quad) | plane<32, 1>(0, quad, 2); }
  INLINE Floats scale(int span) const {
    const Words four = plane<8, 4>(96, span / 4) | plane<4, 2>(104, span / 4, 4);
    return half_at(108) * number((four >> span % 4 * 8 & 255) - 32);
  }
};

template <int BITS> struct WithMinimums : Block<256, 32 * BITS + 16, BITS> {
  static constexpr bool AFFINE = true;

  INLINE Words codes(int quad) const {
    if (BITS == 4) return this->template plane<32, 4>(16, quad);
    return this->template plane<32, 4>(48, quad) | this->template plane<32, 1>(16, quad, 4);
  }
  INLINE Floats six_bits(int span, int is_minimum) const {
    const Words low = this->word(4 + 4 * is_minimum), high = this->word(12) >> 4 * is_minimum;
    const Words four = span < 4 ? low : (high & each_byte(15)) | (low >> 2 & each_byte(48));
    return number(four >> span % 4 * 8 & 63);
  }
  INLINE Floats scale(int span) const { return half(this->word(0)) * six_bits(span, 0); }
  INLINE Floats offset(int span) const { return -half(this->word(0) >> 16) * six_bits(span, 1); }
};

using Q4_K = WithMinimums<4>;
using Q5_K = WithMinimums<5>;

struct Q6_K : Block<256, 210, 6, 16> {
  static constexpr int BIAS = 32;
  static constexpr bool ODD_LAST = true;
  INLINE Words codes(int quad) const { return plane<64, 4>(0, quad) | plane<32, 2>(128, quad, 4); }
  INLINE Floats scale(int span) const {
    return half_at(208) * convert<Floats>(field<Ints>(192 + span / 4 * 4) << (24 - span % 4 * 8) >> 24);
  }
};

// ---- One or two bits, after an fp16 scale ----

struct Q1_0 : Block<128, 18, 2> {
  static constexpr int BIAS = 1;
  INLINE Words codes(int quad) const { return spread(bits(2, 4 * quad, 4)) << 1; }
  INLINE Floats scale(int) const { return half_at(0); }
};

struct Q2_0 : Block<64, 18, 2> {
  static constexpr int BIAS = 1;
  INLINE Words codes(int quad) const {
    const Words pairs = byte(2, quad) | byte(2, quad) << 12;
    return (pairs | pairs << 6) & each_byte(3);
  }
  INLINE Floats scale(int) const { return half_at(0); }
};

// ---- Ternary ----

struct TQ2_0 : Block<256, 66, 2> {
  static constexpr int BIAS = 1;
  static constexpr bool ODD_LAST = true;
  INLINE Words codes(int quad) const { return plane<32, 2>(0, quad); }
  INLINE Floats scale(int) const { return half_at(64); }
};

// A byte is a fraction of 256 whose first five base-3 digits are codes.
struct TQ1_0 : Block<256, 54, 2> {
  static constexpr int BIAS = 1;
  static constexpr bool ODD_LAST = true;

  INLINE Words codes(int quad) const {
    constexpr u8 POWERS[] = {1, 3, 9, 27, 81};
    const int c = 4 * quad, run = c < 160 ? 32 : c < 240 ? 16 : 4, first = c < 160 ? 0 : c < 240 ? 32 : 48;
    const auto fractions = field<Vector<u8, 64>>(first + (c - 5 * first) % run) * POWERS[(c - 5 * first) / run];
    return bit_cast<Words>(-(fractions > u8(85)) - (fractions > u8(170)));
  }
  INLINE Floats scale(int) const { return half_at(52); }
};

// ---- The types whose 4-bit code picks one of 16 integers. formats.py defines those LEVELS. ----

#ifdef LEVELS
INLINE Words levels(Words indices) { return look_up(Table{LEVELS}, indices); }

struct IQ4_NL : Block<32, 18, 8> {
  INLINE Words codes(int quad) const { return levels(plane<16, 4>(2, quad)); }
  INLINE Floats scale(int) const { return half_at(0); }
};

struct IQ4_XS : Block<256, 136, 8> {
  INLINE Words codes(int quad) const { return levels(plane<16, 4>(8, quad)); }
  INLINE Floats scale(int span) const {
    return half(word(0)) * number((bits(4, 4 * span, 4) | bits(0, 16 + 2 * span, 2) << 4) - 32);
  }
};

// The levels of these two are twice the values of FP4, so their scales are halved.
struct MXFP4 : Block<32, 17, 8> {
  INLINE Words codes(int quad) const { return levels(plane<16, 4>(1, quad)); }
  INLINE Floats scale(int) const { return 0.5f * bit_cast<Floats>(convert<Words>(field<Vector<u8>>(0)) << 23); }
};

template <bool SCALED> struct Nvfp4 : Block<64, 36 + 2 * SCALED, 8, 16> {
  static constexpr int HEAD = 2 * SCALED;

  INLINE Words codes(int quad) const { return levels(this->template plane<8, 4>(HEAD + 4, quad)); }
  INLINE Floats scale(int span) const {  // an E4M3 number's bits, put in a half, give 1/256 of its value
    const Words e4m3 = this->byte(HEAD, span);
    const Floats own = half(e4m3 == 127 ? Words(0) : (e4m3 & 127) << 7);  // its NaN counts as 0
    return SCALED ? this->half_at(0) / 2 * own : 128 * own;
  }
};

using NVFP4 = Nvfp4<false>;
using NVFP4_SCALED = Nvfp4<true>;
#endif

// ---- The types in which an index picks 4 or 8 weights from a GRID, scaled by d * (2 s + 1) ----
//
// An entry has the number of a level for each weight: the first four in its bytes' low nibbles, and any others in the
// high ones. Adding 8 to that number gives the level of the other sign. An *octet* is 8 columns.

#ifdef GRID
constexpr u32 ENTRIES[] = {GRID};

INLINE Words entries(Words indices) { return gather(ENTRIES, indices); }

INLINE Words nibbles(Words entry, int quad) { return entry >> quad % 2 * 4 & each_byte(7); }
INLINE Floats odd(Words s) { return number(2 * s + 1); }

// The octet has 8 signs, of which these are the quad's.
INLINE Words signed_levels(Words numbers, Words signs, int quad) {
  return levels(numbers | spread(signs >> quad % 2 * 4 & 15) << 3);
}

INLINE Words with_parity(Words seven) {
  Words parity = seven ^ seven << 4;
  parity ^= parity << 2;
  return seven | ((parity ^ parity << 1) & 128);
}

struct IQ2_XXS : Block<256, 66, 8> {
  INLINE Words codes(int quad) const {
    const int at = 2 + quad / 8 * 8, octet = quad / 2 % 4;
    return signed_levels(nibbles(entries(byte(at, octet)), quad), with_parity(bits(at + 4, 7 * octet, 7)), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) / 8 * odd(bits(6 + 8 * span, 28, 4)); }
};

struct IQ2_XS : Block<256, 74, 8, 16> {
  INLINE Words codes(int quad) const {
    const int bit = quad / 2 * 16;
    return signed_levels(nibbles(entries(bits(2, bit, 9)), quad), with_parity(bits(2, bit + 9, 7)), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) / 8 * odd(bits(66, 4 * span, 4)); }
};

struct IQ2_S : Block<256, 82, 8, 16> {
  INLINE Words codes(int quad) const {
    const int octet = quad / 2;
    return signed_levels(nibbles(entries(byte(2, octet) | bits(66, 2 * octet, 2) << 8), quad), byte(34, octet), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) / 8 * odd(bits(74, 4 * span, 4)); }
};

struct IQ3_XXS : Block<256, 98, 8> {
  INLINE Words codes(int quad) const {
    return signed_levels(entries(byte(2, quad)), with_parity(bits(66 + quad / 8 * 4, quad / 2 % 4 * 7, 7)), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) / 4 * odd(bits(66 + 4 * span, 28, 4)); }
};

struct IQ3_S : Block<256, 110, 8> {
  INLINE Words codes(int quad) const {
    return signed_levels(entries(byte(2, quad) | bits(66, quad, 1) << 8), byte(74, quad / 2), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) * odd(bits(106, 4 * span, 4)); }
};

// In these two a weight is -1, 0 or 1, plus or minus an eighth. Their levels are in eighths.
INLINE Words shifted_levels(Words index, Words is_down, int quad) {
  return levels(nibbles(entries(index), quad) | (-is_down & each_byte(8)));
}

struct IQ1_S : Block<256, 50, 8> {
  INLINE Words codes(int quad) const {
    const int octet = quad / 2, bit = quad / 8 * 16;
    return shifted_levels(byte(2, octet) | bits(34, bit + octet % 4 * 3, 3) << 8, bits(34, bit + 15, 1), quad);
  }
  INLINE Floats scale(int span) const { return half_at(0) / 8 * odd(bits(34, 16 * span + 12, 3)); }
};

struct IQ1_M : Block<256, 56, 8, 16> {
  INLINE Words codes(int quad) const {
    const int octet = quad / 2;
    return shifted_levels(byte(0, octet) | bits(32, 4 * octet, 3) << 8, bits(32, 4 * octet + 3, 1), quad);
  }
  INLINE Floats scale(int span) const {
    const Words d = bits(48, 12, 4) | bits(48, 28, 4) << 4 | bits(48, 44, 4) << 8 | bits(48, 60, 4) << 12;
    return half(d) / 8 * odd(bits(48, span / 4 * 16 + span % 4 * 3, 3));
  }
};
#endif
