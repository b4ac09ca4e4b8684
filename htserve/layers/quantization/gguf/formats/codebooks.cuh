// The types whose 4-bit code picks one of 16 integers. type_macros() defines the *_MAGNITUDES.
#pragma once
#include "layers/quantization/gguf/formats/integers.cuh"

// LOW and HIGH hold the magnitudes for codes 0-7 and 8-15, a byte each and all under 128. One of the two is negative.
template <int ROW_BYTES, bool LOW_IS_NEGATIVE, u64 LOW, u64 HIGH> struct Codebook : Record<ROW_BYTES> {
  static constexpr int META = 512;

  template <class Code> DEV void put_codes(int h, int t, Code code_of_column) {
    NO_UNROLL for (int c = 0; c < 64; c++) this->put(c / 8 * 64 + 32 * h + c % 8 * 4, 4, code_of_column(64 * t + c));
  }

  DEV void decode(const Scales& s, int h, int j, u32 (&w)[4]) const {
    const u32 codes = this->word[2 * j + h], flipped = codes ^ 0x88888888;
    UNROLL for (int i = 0; i < 2; i++) {
      // A selector with its top bit set yields the byte's sign, so each table gives 0 for the other's codes.
      const u32 low = prmt_signs(u32(LOW), u32(LOW >> 32), codes >> 16 * i);
      const u32 high = prmt_signs(u32(HIGH), u32(HIGH >> 32), flipped >> 16 * i);
      const u32 bytes = LOW_IS_NEGATIVE ? 0x80808080 + high - low : 0x80808080 + low - high;
      UNROLL for (int p = 0; p < 2; p++) w[2 * i + p] = hmul(byte_integers(bytes, p, 128), both(s.scale[j / 2], h));
    }
  }
};

#ifdef IQ4_NL_MAGNITUDES
using IQ4_NL = Blocks32<4, false, Codebook<144, true, IQ4_NL_MAGNITUDES>>;

struct IQ4_XS : Codebook<136, true, IQ4_NL_MAGNITUDES> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<16, 4>(row + 8, c); });
    for (int i = 0; i < 2; i++)
      put_field(META, 6, i, h, plane<1, 4>(row + 4, 2 * t + i) | plane<1, 2>(row + 2, 2 * t + i) << 4);
    put_shared(h, t, half_at(row));
  }

  DEV Scales scales() const {
    const u32 d = shared();
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = hmul(integer_fields(META, 6, i / 2, 32), d);
    return s;
  }
};
#endif

#ifdef MXFP4_MAGNITUDES  // twice the values of FP4, so the scales are halved
struct MXFP4 : Codebook<136, false, MXFP4_MAGNITUDES> {
  DEV void pack(const u8* row, int h, int t) {
    put_codes(h, t, [&](int c) { return plane<16, 4>(row + c / 32 * 17 + 1, c % 32); });
    for (int i = 0; i < 2; i++) put_field(META, 8, i, h, row[(2 * t + i) * 17]);
  }

  DEV float scale(int field) const { return 0.5f * __uint_as_float(get(META + 8 * field, 8) << 23); }

  DEV Scales scales() const {
    Scales s;
    UNROLL for (int i = 0; i < 4; i++) s.scale[i] = ::pack(scale(i / 2 * 2), scale(i / 2 * 2 + 1));
    return s;
  }
};

// With SCALED, each block starts with an fp16 of 256 times its tensor's scale: see scaled.py.
template <bool SCALED> struct Nvfp4 : Codebook<144 + 8 * SCALED, false, MXFP4_MAGNITUDES> {
  static constexpr int META = 512, FACTOR = META + 64, HEAD = 2 * SCALED;

  DEV void pack(const u8* row, int h, int t) {
    const u8* block = row + (HEAD + 36) * t + HEAD;
    this->put_codes(h, t, [&](int c) { return plane<8, 4>(block + 4, c % 64); });
    for (int i = 0; i < 4; i++) this->put_field(META, 8, i, h, block[i] == 127 ? 0 : block[i] & 127);  // NaN gives 0
    if constexpr (SCALED) this->put_field(FACTOR, 16, 0, h, half_at(block - HEAD));
  }

  DEV Scales scales() const {  // an E4M3 number's bits, put in a half, give 1/256 of its value
    u32 factor = power_of_2(7);
    if constexpr (SCALED) factor = hmul(this->fields(FACTOR, 16, 0), power_of_2(-1));
    Scales s;
    UNROLL for (int i = 0; i < 4; i++)
      s.scale[i] = hmul(prmt(this->word[META / 32 + i / 2], 0, i % 2 ? 0x4342 : 0x4140) << 7, factor);
    return s;
  }
};

using NVFP4 = Nvfp4<false>;
using NVFP4_SCALED = Nvfp4<true>;
#endif
