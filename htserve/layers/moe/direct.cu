// The experts in decoding one token, with the least latency. Given logits instead of choices, a block makes those that
// it needs itself, which is quicker than a launch for them.
//
// Macros: those of decoding.cuh and routing.cuh; STARTS_EARLY, if kernels do, which is when prefetching pays.
#include "layers/moe/decoding.cuh"
#include "layers/moe/routing.cuh"

// A block of `down` must fit on an SM beside those of `gate_up`, to make its choices while they run.
constexpr int GATE_UP_REGISTERS = 64, DOWN_REGISTERS = 80;

DEV void prefetch(const Slice& slice) {
  if (!slice.is_empty())
    with_format<TYPES>(slice.w.type, [&](auto format) {
      using Format = decltype(format);
      NO_UNROLL for (int column = slice.first; column < slice.w.width; column += slice.step)
        warp_prefetch_l2(slice.w.tile<Format>(slice.matrix, slice.row, column), Format::TILE_BYTES);
    });
}

// A C fragment whose columns all hold one token's products. `meanwhile` runs once the first weights are on their way,
// and before x is read. A tile's activations come in one load, which the lanes then pass round.
template <class Meanwhile> DEV float4 multiply(const Slice& slice, const u16* x, int token, Meanwhile meanwhile) {
  const int lane = threadIdx.x % 32, width = slice.w.width, step = slice.step;
  const uint4* words = token_words(x, width, token) + lane / 4 * 32;
  float sums[1][1][4] = {};
  if (slice.is_empty()) meanwhile();
  else with_format<TYPES>(slice.w.type, [&](auto format) {
    using Format = decltype(format);
    const u8* source = slice.start<Format>();
    Format tile[1];
    tile[0].load(source, lane);
    if (STARTS_EARLY && slice.first + step < width)
      warp_prefetch_l2(source + step * Format::TILE_BYTES, Format::TILE_BYTES);
    meanwhile();
    uint4 coming = words[256 * slice.first];
    NO_UNROLL for (int next = slice.first + step;; next += step) {
      const uint4 word = coming;
      if (next < width) coming = words[256 * next];
      const auto passed = [&](int, int j) {
        const int from = 4 * j + lane % 4;
        return make_uint4(shfl(word.x, from), shfl(word.y, from), shfl(word.z, from), shfl(word.w, from));
      };
      multiply_tiles<Sums::SHRUNK>(tile, passed, sums);
      if (next >= width) break;
      tile[0].load(source += step * Format::TILE_BYTES, lane);
    }
    unshrink<Format>(sums);
  });
  return fragment(sums[0][0]);
}

DEV void save_column(float (&values)[16], float4 sums) {
  if (const int lane = threadIdx.x % 32; lane % 4 == 0) values[lane / 4] = sums.x, values[lane / 4 + 8] = sums.z;
}

// Grid (choices, rows of tiles with their padding).
extern "C" __global__ void __maxnreg__(GATE_UP_REGISTERS)
gate_up(GATE_UP_PARAMETERS, ROUTING_PARAMETERS, const Choice* choices) {
  __shared__ float partial[2 * SLICES][16];
  __shared__ int chosen;
  const GateUp self = GATE_UP;
  const int warp = warp_index(), pair = blockIdx.x, row = blockIdx.y;
  const Slice slice = self.slice(is_routed(pair), row, warp);
  prepare_formats<TYPES>();
  ROUTING.prefetch();
  if (STARTS_EARLY && pair == USED) prefetch(slice.of(0));  // the shared expert needs no choosing
  wait_for_previous_kernel();
  let_next_kernel_start();  // in this order, so that `down` may read logits, choices and addresses as soon as it starts

  if (x_squares) prefetch_l1(x_squares);
  if (logits) {
    if (warp == row % 4)  // blocks that share an SM then mostly choose on different schedulers
      if (const int expert = ROUTING.expert(0, pair); threadIdx.x % 32 == 0) chosen = expert;
    __syncthreads();
  }
  const int matrix = self.matrix(pair, logits ? chosen : choices[pair].expert);
  if (matrix < 0) return;
  save_column(partial[warp], multiply(slice.of(matrix), x, 0, [] {}));
  __syncthreads();
  if (const int i = threadIdx.x; i < 16)
    self.store(pair, matrix, 16 * row + i, SCALING.of(0), [&](int warp) { return partial[warp][i]; });
}

// DOWN_SLICES warps take a choice, and load its weights while `gate_up` runs. Grid (1, rows of tiles).
extern "C" __global__ void __maxnreg__(DOWN_REGISTERS)
down(DOWN_PARAMETERS, ROUTING_PARAMETERS, const Choice* choices) {
  __shared__ Down::Partial partial[SUMMED];
  __shared__ Choice own[SUMMED];
  const Down self = DOWN;
  const int warp = warp_index(), lane = threadIdx.x % 32, nth = warp / DOWN_SLICES, nth_slice = warp % DOWN_SLICES;
  const int row = blockIdx.y, column = 16 * row + lane % 16;
  prepare_formats<TYPES>();
  float2 preloaded;
  if (warp == 0) {
    preloaded = self.preload(0, column);
    const Choice* given = choices + min(lane, USED);
    const Choice choice = logits ? ROUTING.choose(0) : Choice{__ldcg(&given->expert), __ldcg(&given->weight)};
    if (lane < SUMMED) own[lane] = {self.matrix(lane, choice.expert), choice.weight};
  }
  __syncthreads();

  const Slice slice = self.slice(nth < USED, row, nth_slice).of(own[nth].expert);
  const auto times = [&](const u16* x, int token) {
    return multiply(slice, x, token, [] {
      let_next_kernel_start();  // only now, so that its loads queue behind these
      wait_for_previous_kernel();
    });
  };
  save_column(partial[nth][nth_slice], self.product(slice, nth, times));
  __syncthreads();
  if (warp == 0) self.store(0, column, lane < 16, preloaded, own, partial);
}
