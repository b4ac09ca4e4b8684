// Vectors of 16 lanes, and every instruction that differs between processors. Where registers are narrower, the
// compiler splits each vector over several.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long;
using u64 = unsigned long;

#define EXPORT extern "C" [[gnu::visibility("default")]]
#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable)")

constexpr int LANES = 16;
constexpr float INFINITY = __builtin_inff();

template <class T, int N = LANES> using Vector [[clang::ext_vector_type(N)]] = T;
using Floats = Vector<float>;
using Ints = Vector<int>;
using Words = Vector<u32>;
using Halves = Vector<u16>;  // the bits of fp16 numbers

template <class T> INLINE constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> INLINE constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T> INLINE constexpr T ceil_div(T a, int b) { return (a + b - 1) / b; }
template <class To, class From> INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }
template <class To, class From> INLINE To convert(From x) { return __builtin_convertvector(x, To); }

template <class V = Floats> INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V> INLINE void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

// For the end of a row: only so many lanes, if they are fewer than all. The others load as zeros.
INLINE Floats load(const float* from, i64 n) {
  if (n >= LANES) return load(from);
  Floats v = 0;
  NO_UNROLL for (int i = 0; i < n; i++) v[i] = from[i];
  return v;
}

INLINE void store(float* to, Floats v, i64 n) {
  if (n >= LANES) store(to, v);
  else NO_UNROLL for (int i = 0; i < n; i++) to[i] = v[i];
}

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE Floats abs(Floats x) { return __builtin_elementwise_abs(x); }

template <int N> INLINE float sum_lanes(Vector<float, N> v) {
  if constexpr (N == 2) return v.x + v.y;
  else return sum_lanes<N / 2>(v.lo + v.hi);
}

template <int N> INLINE float max_lanes(Vector<float, N> v) {
  if constexpr (N == 2) return max(v.x, v.y);
  else return max_lanes<N / 2>(max(v.lo, v.hi));
}

// To the nearest integer, and of two the even one, for magnitudes below 2^22.
INLINE Ints round(Floats x) { return bit_cast<Ints>(x + 0x1.8p23f) - 0x4b400000; }

INLINE Floats exp2(Floats x) {
  const Floats clamped = min(max(x, Floats(-127)), Floats(128));
  const Ints whole = round(clamped);
  const Floats f = clamped - convert<Floats>(whole);
  Floats power = 1.52527338e-5f;  // Taylor's series, which is within 1e-8 for |f| <= 1/2
  constexpr float TERMS[] = {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, .240226507f, .693147181f, 1};
  UNROLL for (float term : TERMS) power = power * f + term;
  return power * bit_cast<Floats>((whole + 127) << 23);
}

INLINE Floats exp(Floats x) { return exp2(x * 1.44269504f); }
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

// ---- fp16 ----

#if defined(__F16C__) || defined(__aarch64__)
INLINE Floats widen(Halves h) { return convert<Floats>(bit_cast<Vector<_Float16>>(h)); }
INLINE Halves narrow(Floats x) { return bit_cast<Halves>(convert<Vector<_Float16>>(x)); }
#else
INLINE Floats widen(Halves h) {
  const Words bits = convert<Words>(h), shifted = (bits & 0x7fff) << 13;
  const Words finite = bit_cast<Words>(bit_cast<Floats>(shifted) * 0x1p112f);
  return bit_cast<Floats>((shifted >= 0x0f800000 ? shifted | 0x7f800000 : finite) | bits >> 15 << 31);
}

INLINE Halves narrow(Floats x) {
  const Words bits = bit_cast<Words>(abs(x));
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = bit_cast<Words>(round(abs(x) * 0x1p24f));
  const Words magnitude = bits > 0x7f800000 ? Words(0x7e00) : bits < 113 << 23 ? subnormal : min(normal, Words(0x7c00));
  return convert<Halves>(magnitude | bit_cast<Words>(x) >> 31 << 15);
}
#endif

INLINE float widen(u16 h) { return widen(Halves(h))[0]; }
INLINE u16 narrow(float x) { return narrow(Floats(x))[0]; }

// ---- Bytes, four to a lane ----

#if defined(__AVX512VNNI__)
constexpr int REGISTER_BYTES = 64;
#elif defined(__AVX2__)
constexpr int REGISTER_BYTES = 32;
#else
constexpr int REGISTER_BYTES = 16;
#endif

using Register = Vector<int, REGISTER_BYTES / 4>;
using RegisterBytes = Vector<char, REGISTER_BYTES>;
using RegisterShorts = Vector<short, REGISTER_BYTES / 2>;

// Applies an instruction to each register of some vectors.
template <class Instruction, class... V> INLINE auto by_register(Instruction instruction, V... v) {
  if constexpr (((sizeof(V) == REGISTER_BYTES) && ...)) return bit_cast<Register>(instruction(bit_cast<Register>(v)...));
  else {
    const auto low = by_register(instruction, v.lo...), high = by_register(instruction, v.hi...);
    Vector<int, sizeof low / 2> both;
    both.lo = low, both.hi = high;
    return both;
  }
}

INLINE RegisterBytes bytes(Register x) { return bit_cast<RegisterBytes>(x); }

using Table = Vector<i8>;

// SSE2 has no instruction for this. Unrolled into every decoder, it would take half a minute to compile.
[[gnu::noinline]] inline Register look_up_singly(RegisterBytes entries, RegisterBytes indices) {
  return bit_cast<Register>(__builtin_shufflevector(entries, indices));
}

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Words look_up(Table table, Words indices) {
  const auto words = bit_cast<Vector<int, 4>>(table);
  return bit_cast<Words>(by_register([](Register entries, Register i) INLINED {
#if defined(__AVX512VNNI__)
    return __builtin_ia32_pshufb512(bytes(entries), bytes(i));
#elif defined(__AVX2__)
    return __builtin_ia32_pshufb256(bytes(entries), bytes(i));
#elif defined(__aarch64__)
    asm("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(i) : "w"(entries));
    return i;
#else
    return look_up_singly(bytes(entries), bytes(i));
#endif
  }, Ints(words.xyzwxyzwxyzwxyzw), indices));
}

INLINE Words gather(const u32* table, Words indices) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  return bit_cast<Words>(by_register([table](Register i) INLINED {
    return __builtin_ia32_gatherd_d256(Register(0), reinterpret_cast<const int*>(table), i, Register(-1), 4);
  }, indices));
#else
  return __builtin_masked_gather(Vector<bool>(true), bit_cast<Ints>(indices), table);
#endif
}

// Whether `dot` takes codes as unsigned bytes. Otherwise they are signed.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool UNSIGNED_CODES = true;
#else
constexpr bool UNSIGNED_CODES = false;
#endif

// In each lane, the dot product of the bytes of N codes with the signed bytes of N words, which are above -128.
// Codes of fewer than 8 BITS are not negative.
template <int BITS, int N> INLINE Ints dot(const Words* codes, const int* x) {
  Ints sum = 0;
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
  constexpr int RUN = BITS >= 7 ? 1 : min(N, 128 >> BITS);  // products that add up within 16 bits
  UNROLL for (int first = 0; first < N; first += RUN) {
    Ints pairs = 0;
    UNROLL for (int i = first; i < first + RUN; i++)
      pairs = by_register([](Register pairs, Register code, Register x) INLINED {
        RegisterBytes a = bytes(code), b = bytes(x);
        if (BITS == 8) b = __builtin_ia32_psignb256(b, a), a = __builtin_elementwise_abs(a);
        return bit_cast<RegisterShorts>(pairs) + RegisterShorts(__builtin_ia32_pmaddubsw256(a, b));
      }, pairs, codes[i], Ints(x[i]));
    sum += by_register([](Register pairs) INLINED {
      return __builtin_ia32_pmaddwd256(bit_cast<RegisterShorts>(pairs), RegisterShorts(1));
    }, pairs);
  }
#else
  UNROLL for (int i = 0; i < N; i++)
    sum = by_register([](Register sum, Register code, Register x) INLINED {
#if defined(__AVX512VNNI__)
      return __builtin_ia32_vpdpbusd512(sum, bytes(code), bytes(x));
#elif defined(__AVXVNNI__)
      return __builtin_ia32_vpdpbusd256(sum, bytes(code), bytes(x));
#elif defined(__ARM_FEATURE_DOTPROD)
      asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(code), "w"(x));
      return sum;
#else
      const auto a = bit_cast<RegisterShorts>(code), b = bit_cast<RegisterShorts>(x);
      const auto pairs = bit_cast<Register>((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
      return sum + (pairs >> 16) + (pairs << 16 >> 16);
#endif
    }, sum, codes[i], Ints(x[i]));
#endif
  return sum;
}

// Left to itself, the compiler starts an unrolled loop with all of its loads, and then runs out of registers.
INLINE void keep_order() { asm volatile("" ::: "memory"); }

INLINE void pause() {
#ifdef __aarch64__
  asm volatile("isb");
#else
  __builtin_ia32_pause();
#endif
}
