// One TYPE's products. A row's sum takes the groups of its columns in order, whichever loop below makes it.
#include "layers/quantization/gguf/panels/format.h"
#include "layers/quantization/gguf/panels/formats.h"

constexpr int BLOCK_GROUPS = TYPE::COLUMNS / GROUP, BLOCK_BYTES = LANES * TYPE::BYTES;
// The processor's own prefetcher stops at the edge of a page. A block's last bytes may be needed first.
constexpr int PREFETCH_BYTES = BLOCK_BYTES + 4096;

// One group of a panel, decoded.
template <class Type, bool FLOATS = Type::FLOATS> struct Decoded {
  using Input = QuantizedGroup;
  static constexpr int SPANS = GROUP / Type::SPAN, QUADS = Type::SPAN / 4;
  static constexpr bool FLIPPED = Type::BITS == 8 && UNSIGNED_CODES;
  static constexpr int BIAS = Type::BIAS + 128 * FLIPPED;
  static constexpr bool OFFSETS = Type::AFFINE || BIAS;
  Words codes[GROUP / 4];
  Floats scales[SPANS], offsets[SPANS];

  INLINE void decode(Type block, int group) {
    UNROLL for (int i = 0; i < GROUP / 4; i++) codes[i] = block.codes(GROUP / 4 * group + i) ^ each_byte(128 * FLIPPED);
    UNROLL for (int i = 0; i < SPANS; i++) {
      scales[i] = block.scale(SPANS * group + i);
      if constexpr (Type::AFFINE) offsets[i] = block.offset(SPANS * group + i);
      else if (OFFSETS) offsets[i] = scales[i] * -BIAS;
    }
  }

  INLINE Floats times(const Input& x) const {
    const auto span = [&](int i) INLINED {
      return convert<Floats>(dot<Type::BITS, QUADS>(codes + QUADS * i, x.quads + QUADS * i));
    };
    Floats product = span(0) * scales[0];
    if constexpr (SPANS == 2) product += span(1) * scales[1];
    return product;
  }

  INLINE void add_product(const Input& x, Floats& sum) const {
    sum += times(x) * x.scale;
    if constexpr (OFFSETS) UNROLL for (int i = 0; i < SPANS; i++) sum += offsets[i] * (SPANS == 1 ? x.sum : x.half_sums[i]);
  }

  INLINE Floats weights(int column) const {
    const Ints word = bit_cast<Ints>(codes[column / 4] ^ each_byte(128 * FLIPPED));
    const Floats scaled = scales[column / Type::SPAN] * convert<Floats>((word << (24 - column % 4 * 8) >> 24) - Type::BIAS);
    return Type::AFFINE ? scaled + offsets[column / Type::SPAN] : scaled;
  }
};

template <class Type> struct Decoded<Type, true> {
  using Input = FloatGroup;
  Floats columns[GROUP];

  INLINE void decode(Type block, int) { UNROLL for (int i = 0; i < GROUP; i++) columns[i] = block.weights(i); }

  INLINE void add_product(const Input& x, Floats& sum) const {
    Floats even = columns[0] * x.values[0], odd = columns[1] * x.values[1];
    UNROLL for (int i = 2; i < GROUP; i += 2) even += columns[i] * x.values[i], odd += columns[i + 1] * x.values[i + 1];
    sum += even + odd;
  }

  INLINE Floats weights(int column) const { return columns[column]; }
};

using Group = Decoded<TYPE>;
using GroupInput = Group::Input;
constexpr int CHUNK = TYPE::FLOATS ? 2 : 8;  // groups that are decoded at once: a strip's then fill half of L1

// Calls use(decoded, group) for a block's groups, and meanwhile asks for the bytes that lie further on.
template <class Use> INLINE void decode_block(const u8* block, int ahead, Use use) {
  UNROLL for (int group = 0; group < BLOCK_GROUPS; group++) {
    constexpr int N_LINES = ceil_div(BLOCK_BYTES, 64);
    UNROLL for (int line = group * N_LINES / BLOCK_GROUPS; line < (group + 1) * N_LINES / BLOCK_GROUPS; line++)
      __builtin_prefetch(block + ahead + 64 * line);
    Group decoded;
    decoded.decode(bit_cast<TYPE>(block), group);
    use(decoded, group);
    keep_order();
  }
}

[[gnu::noinline]] static void decode_chunk(const u8* blocks, int n_groups, int ahead, Group* __restrict chunk) {
  NO_UNROLL for (int first = 0; first < n_groups; first += BLOCK_GROUPS, blocks += BLOCK_BYTES)
    decode_block(blocks, ahead, [&](const Group& decoded, int group) INLINED { chunk[first + group] = decoded; });
}

// One token's product is made as the weights are decoded.
static Floats multiply_one(const u8* blocks, int n_groups, const GroupInput* x, Floats sum) {
  NO_UNROLL for (int first = 0; first < n_groups; first += BLOCK_GROUPS, blocks += BLOCK_BYTES)
    decode_block(blocks, PREFETCH_BYTES, [&](const Group& decoded, int group) INLINED {
      decoded.add_product(x[first + group], sum);
    });
  return sum;
}

template <int N = TOKEN_TILE>
static void multiply_tile(const Group* chunk, int n_groups, const GroupInput* x, int n_tokens, Floats* sums) {
  if constexpr (N > 1)
    if (n_tokens < N) return multiply_tile<N - 1>(chunk, n_groups, x, n_tokens, sums);
  Floats held[N];
  UNROLL for (int t = 0; t < N; t++) held[t] = sums[t];
  NO_UNROLL for (int group = 0; group < n_groups; group++)
    UNROLL for (int t = 0; t < N; t++) chunk[group].add_product(x[group * N + t], held[t]);
  UNROLL for (int t = 0; t < N; t++) sums[t] = held[t];
}

static void multiply(const u8* panels, int n_panels, int n_groups, const void* input, int n_tokens, Floats* sums) {
  const GroupInput* x = static_cast<const GroupInput*>(input);
  const i64 panel_bytes = i64(n_groups) / BLOCK_GROUPS * BLOCK_BYTES;
  if (n_tokens == 1) {
    for (int p = 0; p < n_panels; p++) sums[p] = multiply_one(panels + p * panel_bytes, n_groups, x, sums[p]);
    return;
  }
  // A few tokens wait for memory, which is read fastest in order. Many wait for their input, so the panels share it.
  const int together = n_tokens <= TOKEN_TILE ? 1 : n_panels;
  const int ahead = together == 1 ? PREFETCH_BYTES : CHUNK / BLOCK_GROUPS * BLOCK_BYTES;
  Group chunks[STRIP][CHUNK];
  for (int first = 0; first < n_panels; first += together)
    for (int group = 0; group < n_groups; group += CHUNK) {
      const int n = min(CHUNK, n_groups - group);
      for (int p = 0; p < together; p++)
        decode_chunk(panels + (first + p) * panel_bytes + group / BLOCK_GROUPS * BLOCK_BYTES, n, ahead, chunks[p]);
      for (int t = 0; t < n_tokens; t += TOKEN_TILE) {
        const int width = min(TOKEN_TILE, n_tokens - t);
        for (int p = 0; p < together; p++)
          multiply_tile(chunks[p], n, x + t * n_groups + group * width, width, sums + (first + p) * n_tokens + t);
      }
    }
}

static void dequantize(const u8* block, Floats* weights) {
  Group groups[BLOCK_GROUPS];
  decode_chunk(block, BLOCK_GROUPS, BLOCK_BYTES, groups);
  NO_UNROLL for (int c = 0; c < TYPE::COLUMNS; c++) weights[c] = groups[c / GROUP].weights(c % GROUP);
}

EXPORT const Format format = {
    TYPE::COLUMNS, TYPE::BYTES, TYPE::WORD_BYTES, TYPE::ODD_LAST, TYPE::FLOATS, multiply, dequantize,
};
