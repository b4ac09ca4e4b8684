// The types in which an index picks 4 or 8 weights from a table, scaled by d * (2 s + 1). type_macros() defines the
// *_GRIDs. Below, a group is 8 columns of a row, and `group` counts them from the start of the 256.
#pragma once
#include "layers/quantization/gguf/formats/record.cuh"

// Lanes look up unrelated entries, which shared memory serves several times faster than L1 does. An entry is one word,
// since two would double the bank conflicts.
template <const u32* GRID, int WORDS> struct SharedGrid {
  static DEV u32* words() {
    __shared__ uint4 copy[WORDS / 4];
    return reinterpret_cast<u32*>(copy);
  }

  static DEV void fill() {
    for (int i = threadIdx.x; i < WORDS / 4; i += blockDim.x)
      reinterpret_cast<uint4*>(words())[i] = reinterpret_cast<const uint4*>(GRID)[i];
    __syncthreads();
  }

  // The entry whose index is the record's WIDTH bits from `bit` on. One dp4a picks and scales a whole byte.
  template <int WIDTH, class Format> static DEV u32 entry(const Format& record, int bit) {
    const u32 offset = WIDTH == 8 ? __dp4a(record.word[bit / 32], 4u << bit % 32, 0u) : record.get(bit, WIDTH, 2);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(words()) + offset);
  }
};

// The scales of a record from bit AT on, one of WIDTH bits for each SPAN columns, as d * (2 s + 1) * 2^exponent.
template <int AT, int WIDTH, int SPAN, class Format> DEV Scales odd_scales(const Format& record, u32 d, int exponent) {
  Scales s;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 code = record.integer_fields(AT, WIDTH, 16 * i / SPAN, 0);
    s.scale[i] = hmul(hfma(code, power_of_2(exponent + 1), power_of_2(exponent)), d);
  }
  return s;
}

// An entry is ENTRY magnitudes in sixteenths: four bytes, or eight nibbles in which 4 + i picks byte i of MAGNITUDES. A
// group has SIGNS signs: of 7, the eighth is their parity. The record starts with a 16-bit plane for each sign.
// `Blocks` reads a GGUF row: index(row, entry), signs(row, group) and scale(row, span).
//
// A sign's byte above a magnitude's is a subnormal half that is 2^20 times too small, so a weight needs no conversion,
// only its scale. The shrunk scales make up for 2^8 of that. Each row's gain brings a normal `d` between 1/2 and 8,
// so that no scale overflows and no weight loses a bit.
template <class Blocks, const u32* GRID, int ENTRY, int INDEX_BITS, int SIGNS, int SPAN, u32 MAGNITUDES = 0>
struct SignedGrid : Record<32 * INDEX_BITS / ENTRY + 4 * SIGNS + 128 / SPAN + 2> {
  using Table = SharedGrid<GRID, 1 << INDEX_BITS>;
  static constexpr int SHRINK = 1 << 12;
  static constexpr bool HAS_GAIN = true, CROWDS_L1 = ENTRY == 4;
  static constexpr int PER_GROUP = 8 / ENTRY, INDICES = 16 * SIGNS, SCALES = INDICES + 16 * PER_GROUP * INDEX_BITS;

  static DEV void prepare() { Table::fill(); }
  static DEV constexpr int index_bit(int h, int j, int e) {
    return INDICES + ((2 * j + h) * PER_GROUP + e) * INDEX_BITS;
  }

  DEV void pack(const u8* row, int h, int t) {
    NO_UNROLL for (int j = 0; j < 8; j++) {
      const int group = 8 * t + j;
      for (int i = 0; i < SIGNS; i++) this->put(16 * i + 2 * j + h, 1, Blocks::signs(row, group) >> i & 1);
      for (int e = 0; e < PER_GROUP; e++)
        this->put(index_bit(h, j, e), INDEX_BITS, Blocks::index(row, group * PER_GROUP + e));
    }
    for (int i = 0; i < 64 / SPAN; i++) this->put_field(SCALES, 4, i, h, Blocks::scale(row, 64 / SPAN * t + i));
    this->put_shared(h, t, half_at(row));
  }

  DEV Scales scales() const { return scales_of(this->shared(), 0); }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    subnormals(s, h, j, w);
    UNROLL for (int p = 0; p < 4; p++)
      w[p] = hmul(hmul(hmul(w[p], power_of_2(10)), power_of_2(10)), both(s.scale[j / 2], h));
  }

  DEV bool overflows() const { return false; }

  DEV Scales shrunk_scales() const {
    const u32 d = this->shared(), gain = and_or(~d, twice(0x7000), twice(0x0400));  // about 1 / d
    Scales s = scales_of(hmul(d, gain), 8);
    s.gain = gain;
    return s;
  }

  DEV void decode_shrunk(const Scales& s, int h, int j, u32 (&w)[4]) const {
    subnormals(s, h, j, w);
    UNROLL for (int p = 0; p < 4; p++) w[p] = hmul(w[p], both(s.scale[j / 2], h));
  }

 private:
  // In the place of offsets are the signs: a word has a byte of four planes, so one shift brings four signs into place.
  DEV Scales scales_of(u32 d, int exponent) const {
    Scales s = odd_scales<SCALES, 4, SPAN>(*this, d, exponent);
    u32 planes[4] = {this->word[0], this->word[1], this->word[2], this->word[3]};
    if (SIGNS == 7) {
      const u32 six = planes[0] ^ planes[1] ^ planes[2];
      planes[3] = prmt(planes[3], planes[3] ^ six ^ six >> 16, 0x5410);
    }
    UNROLL for (int i = 0; i < 4; i++) s.offset[i] = prmt(planes[i & 2], planes[i | 1], i % 2 ? 0x7531 : 0x6420);
    return s;
  }

  DEV void subnormals(const Scales& s, int h, int j, u32 (&w)[4]) const {
    u32 entry;
    UNROLL for (int e = 0; e < 2; e++) {
      if (e < PER_GROUP) entry = Table::template entry<INDEX_BITS>(*this, index_bit(h, j, e));
      else entry = __dp2a_lo(entry, 0x100u, 0u);  // its high half: a shift would take the busier integer pipe
      const u32 magnitudes = ENTRY == 4 ? entry : prmt_signs(0, MAGNITUDES, entry);
      const u32 signs = s.offset[2 * e + j / 4] << (7 - (2 * j + h) % 8) & 0x80808080;
      w[2 * e] = prmt(magnitudes, signs, 0x5140), w[2 * e + 1] = prmt(magnitudes, signs, 0x7362);
    }
  }
};

#ifdef IQ2_XXS_GRID
__device__ __align__(16) const u32 IQ2_XXS_ENTRIES[] = {IQ2_XXS_GRID};
struct IQ2_XXS : SignedGrid<IQ2_XXS, IQ2_XXS_ENTRIES, 8, 8, 7, 32, IQ2_XXS_MAGNITUDES> {
  static DEV u32 index(const u8* row, int group) { return row[2 + group / 4 * 8 + group % 4]; }
  static DEV u32 signs(const u8* row, int group) { return bits_at(row + 6 + group / 4 * 8, group % 4 * 7, 7); }
  static DEV u32 scale(const u8* row, int span) { return row[9 + 8 * span] >> 4; }
};
#endif

#ifdef IQ2_XS_GRID
__device__ __align__(16) const u32 IQ2_XS_ENTRIES[] = {IQ2_XS_GRID};
struct IQ2_XS : SignedGrid<IQ2_XS, IQ2_XS_ENTRIES, 8, 9, 7, 16, IQ2_XS_MAGNITUDES> {
  static DEV u32 index(const u8* row, int group) { return bits_at(row + 2, 16 * group, 9); }
  static DEV u32 signs(const u8* row, int group) { return row[3 + 2 * group] >> 1; }
  static DEV u32 scale(const u8* row, int span) { return plane<1, 4>(row + 66, span); }
};
#endif

#ifdef IQ2_S_GRID
__device__ __align__(16) const u32 IQ2_S_ENTRIES[] = {IQ2_S_GRID};
struct IQ2_S : SignedGrid<IQ2_S, IQ2_S_ENTRIES, 8, 10, 8, 16, IQ2_S_MAGNITUDES> {
  static DEV u32 index(const u8* row, int group) { return row[2 + group] | plane<1, 2>(row + 66, group) << 8; }
  static DEV u32 signs(const u8* row, int group) { return row[34 + group]; }
  static DEV u32 scale(const u8* row, int span) { return plane<1, 4>(row + 74, span); }
};
#endif

#ifdef IQ3_XXS_GRID
__device__ __align__(16) const u32 IQ3_XXS_ENTRIES[] = {IQ3_XXS_GRID};
struct IQ3_XXS : SignedGrid<IQ3_XXS, IQ3_XXS_ENTRIES, 4, 8, 7, 32> {
  static DEV u32 index(const u8* row, int entry) { return row[2 + entry]; }
  static DEV u32 signs(const u8* row, int group) { return bits_at(row + 66 + group / 4 * 4, group % 4 * 7, 7); }
  static DEV u32 scale(const u8* row, int span) { return row[69 + 4 * span] >> 4; }
};
#endif

#ifdef IQ3_S_GRID
__device__ __align__(16) const u32 IQ3_S_ENTRIES[] = {IQ3_S_GRID};
struct IQ3_S : SignedGrid<IQ3_S, IQ3_S_ENTRIES, 4, 9, 8, 32> {
  static DEV u32 index(const u8* row, int entry) { return row[2 + entry] | plane<1, 1>(row + 66, entry) << 8; }
  static DEV u32 signs(const u8* row, int group) { return row[74 + group]; }
  static DEV u32 scale(const u8* row, int span) { return plane<1, 4>(row + 106, span); }
};
#endif

#ifdef IQ1_S_GRID
// An entry is eight of -1, 0 and 1. An eighth is added to them, or taken off where the bit for their SHIFT_SPAN columns
// says so. Each is the top two bits of the fp16 number that is twice as large, so a shift and a mask give pair p, and
// the scale is halved.
__device__ __align__(16) const u32 IQ1_ENTRIES[] = {IQ1_S_GRID};

template <class Blocks, int SPAN, int SHIFT_SPAN> struct TernaryGrid : Record<46 + 96 / SPAN + 32 / SHIFT_SPAN> {
  using Table = SharedGrid<IQ1_ENTRIES, 2048>;
  static constexpr int SHIFTS = 176, SCALES = SHIFTS + 128 / SHIFT_SPAN;

  static DEV void prepare() { Table::fill(); }

  DEV void pack(const u8* row, int h, int t) {
    NO_UNROLL for (int j = 0; j < 8; j++) {
      this->put_field(0, 11, j, h, Blocks::index(row, 8 * t + j));
      this->put_field(SHIFTS, 1, 8 * j / SHIFT_SPAN, h, Blocks::shifts_down(row, 8 * t + j));
    }
    for (int i = 0; i < 64 / SPAN; i++) this->put_field(SCALES, 3, i, h, Blocks::scale(row, 64 / SPAN * t + i));
    this->put_shared(h, t, Blocks::d(row));
  }

  DEV Scales scales() const { return odd_scales<SCALES, 3, SPAN>(*this, this->shared(), -1); }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    const u32 entry = Table::entry<11>(*this, (2 * j + h) * 11), scale = s.scale[j / 2];
    const u32 offset = hmul(scale, this->fields(SHIFTS, 1, 8 * j / SHIFT_SPAN) << 15 | power_of_2(-2));
    UNROLL for (int p = 0; p < 4; p++) w[p] = hfma(entry << 2 * p & twice(0xc000), both(scale, h), both(offset, h));
  }
};

struct IQ1_S : TernaryGrid<IQ1_S, 32, 32> {
  static DEV u32 index(const u8* row, int group) {
    return row[2 + group] | bits_at(row + 34, group / 4 * 16 + group % 4 * 3, 3) << 8;
  }
  static DEV u32 shifts_down(const u8* row, int group) { return row[35 + group / 4 * 2] >> 7; }
  static DEV u32 scale(const u8* row, int span) { return row[35 + 2 * span] >> 4 & 7; }
  static DEV u32 d(const u8* row) { return half_at(row); }
};

struct IQ1_M : TernaryGrid<IQ1_M, 16, 8> {
  static DEV u32 index(const u8* row, int group) { return row[group] | (plane<1, 4>(row + 32, group) & 7) << 8; }
  static DEV u32 shifts_down(const u8* row, int group) { return plane<1, 4>(row + 32, group) >> 3; }
  static DEV u32 scale(const u8* row, int span) { return bits_at(row + 48, span / 4 * 16 + span % 4 * 3, 3); }
  static DEV u32 d(const u8* row) { return row[49] >> 4 | (row[51] & 240) | row[53] >> 4 << 8 | (row[55] & 240) << 8; }
};
#endif
