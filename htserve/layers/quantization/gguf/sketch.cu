// See sketch.py. A sketch lies in pieces of PIECE_HEIGHT strips. A strip is a row of tiles: 16 scales, then its codes.
// A code is 2 bits, so a byte has one from each of four steps of int8/operands.cuh. Macros: TYPES, PIECE_HEIGHT, LOTS,
// TILES_WIDE and TILES_HIGH.
#include "layers/floats.cuh"
#include "layers/quantization/gguf/int8/rotation.cuh"
#include "layers/quantization/gguf/stack.cuh"

constexpr int WARPS = 4, LOT_SIZE = (TILES_HIGH + LOTS - 1) / LOTS, PLACE_BITS = 11;
constexpr float SPACING = 0.9957f;  // of the four levels that suit a standard normal distribution best
static_assert(LOT_SIZE <= 1 << PLACE_BITS);

struct SketchStrip {
  float scales[16];
  uint4 codes[2 * TILES_WIDE][32];
};

// Fills a piece from the matrix's rows of tiles at `tiles`, and leaves its address. A block takes a strip.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    draw(const u8* tiles, SketchStrip* piece, SketchStrip** address) {
  using Format = TYPES;
  __shared__ float squares[WARPS][16];
  const int lane = threadIdx.x % 32, warp = warp_index(), n_tiles = (TILES_WIDE - warp + WARPS - 1) / WARPS;
  SketchStrip& strip = piece[blockIdx.x];
  tiles += (i64)(blockIdx.x * TILES_WIDE + warp) * Format::TILE_BYTES;
  let_next_kernel_start();
  Format::prepare();

  float own[2] = {};
  for_each_tile<Format>(tiles, WARPS, n_tiles, [&](const Format (&tile)[1], int) {
    rotate(tile[0], [&](int, const float (&v)[4][4]) {
      UNROLL for (int i = 0; i < 16; i++) own[i / 2 % 2] += v[i / 4][i % 4] * v[i / 4][i % 4];
    });
  });
  UNROLL for (int h = 0; h < 2; h++) squares[warp][lane / 4 + 8 * h] = lanes_sum<4>(own[h]);
  __syncthreads();
  wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *address = piece;

  float per_level[2];
  UNROLL for (int h = 0; h < 2; h++) {
    float total = 0;
    UNROLL for (int other = 0; other < WARPS; other++) total += squares[other][lane / 4 + 8 * h];
    per_level[h] = rsqrtf(total / (256 * TILES_WIDE) + 1e-30f) / SPACING;
    if (warp == 0) strip.scales[lane / 4 + 8 * h] = 1 / per_level[h];
  }
  for_each_tile<Format>(tiles, WARPS, n_tiles, [&](const Format (&tile)[1], int nth) {
    uint4 word = {};
    rotate(tile[0], [&](int j, const float (&v)[4][4]) {
      float levels[4][4];  // -2 to 1, for the values that lie half a level above
      UNROLL for (int i = 0; i < 16; i++)
        levels[i / 4][i % 4] = fminf(fmaxf(fmaf(v[i / 4][i % 4], per_level[i / 2 % 2], -0.5f), -2.f), 1.f);
      const uint4 bytes = step_codes(levels, {1.f, 1.f});
      const auto append = [](u32& to, u32 last) { to = and_or(last, 0x03030303, to << 2 & 0xfcfcfcfc); };
      append(word.x, bytes.x), append(word.y, bytes.y), append(word.z, bytes.z), append(word.w, bytes.w);
      if (j % 4 == 3) strip.codes[2 * (warp + WARPS * nth) + j / 4][lane] = word;
    });
  });
}

// For each token and strip, a key that sorts as its largest product does, and ends in the strip's place in its lot.
// `x` is int8, from tokens.cu, and `keys` is [tokens, LOTS, LOT_SIZE]. A warp takes a strip.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    estimate(const SketchStrip* const* pieces, const uint2* x, int n_tokens, u32* keys) {
  const int lane = threadIdx.x % 32, index = blockIdx.x * WARPS + warp_index();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index >= TILES_HIGH) return;
  const SketchStrip& strip = pieces[index / PIECE_HEIGHT][index % PIECE_HEIGHT];
  const float upper = strip.scales[lane / 4], lower = strip.scales[lane / 4 + 8];
  x += 4 * min(lane / 4, n_tokens - 1) + lane % 4;

  constexpr int AT_ONCE = 8;
  int sums[4] = {};
  NO_UNROLL for (int first = 0; first < 2 * TILES_WIDE; first += AT_ONCE) {
    uint4 words[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      words[i] = load_streaming<uint4>(&strip.codes[min(first + i, 2 * TILES_WIDE - 1)][lane]);
    UNROLL for (int step = 0; step < 4 * AT_ONCE; step++) {
      if (2 * TILES_WIDE % AT_ONCE && first + step / 4 >= 2 * TILES_WIDE) break;
      const auto values = [&](u32 word) { return and_or(word << step % 4 * 2, 0xc0c0c0c0, 0x20202020); };
      const uint4 w = words[step / 4];
      mma_int8(sums, make_uint4(values(w.x), values(w.y), values(w.z), values(w.w)), x[32 * (4 * first + step)]);
    }
  }
  UNROLL for (int i = 0; i < 2; i++) {
    float peak = fmaxf(upper * sums[i], lower * sums[2 + i]);
    UNROLL for (int mask = 4; mask < 32; mask *= 2) peak = fmaxf(peak, shfl_xor(peak, mask));
    const int token = 2 * lane + i, place = index / LOTS;
    const u32 key = key_of(peak) >> PLACE_BITS << PLACE_BITS | place;
    if (token < n_tokens) keys[(token * LOTS + index % LOTS) * LOT_SIZE + place] = key;
  }
}

// The best `count` strips of a lot, to `best` [tokens, LOTS, count]. Grid (LOTS, tokens) of one warp.
extern "C" __global__ void __launch_bounds__(32) pick(const u32* keys, int count, int* best) {
  constexpr int PER_LANE = (LOT_SIZE + 31) / 32;
  const int lot = blockIdx.x, at = blockIdx.y * LOTS + lot;
  let_next_kernel_start();
  wait_for_previous_kernel();
  u32 own[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const int place = 32 * i + threadIdx.x;
    own[i] = place * LOTS + lot < TILES_HIGH ? keys[at * LOT_SIZE + place] : 0;
  }
  NO_UNROLL for (int nth = 0; nth < count; nth++) {
    u32 key = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) key = max(key, own[i]);
    key = warp_max_u32(key);
    UNROLL for (int i = 0; i < PER_LANE; i++) if (own[i] == key) own[i] = 0;
    if (threadIdx.x == 0) best[at * count + nth] = key % (1 << PLACE_BITS) * LOTS + lot;
  }
}
