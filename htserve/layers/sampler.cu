// See sampler.py. Nothing is sorted, and ranks exchange no logits:
//   score          adjusts the logits and finds the peak
//   histogram      radix select by three histograms of how far tokens lie below the peak: a coarse one, then a fine
//                  one within the bin where top-k ends, and one within the bin where top-p ends
//   gumbel_argmax  adds noise to the tokens above the cut and finds each block's leader
//   choose         takes the best leader
// Histograms hold integers, so their sums depend on neither the order of the atomics nor the split of the vocabulary.
// Grid (BLOCKS, width, sequences). What ranks have gathered is [ranks, rows, ...].
#include "layers/batch.cuh"
#include "layers/floats.cuh"

constexpr int BLOCKS = 64, THREADS = 256, BINS = 1024, ROUNDS = 3;
// A token's depth is its distance below the peak, in steps of this many to a nat. Tokens of one depth tie for the
// cut-offs. The noise spans 26 nats, so no token beyond the deepest bin could win.
constexpr float STEPS = 32768;
constexpr int DEEPEST = BINS * BINS - 1;
// A bin counts its tokens in the low bits, and sums their odds against the peak, in fixed point, in the high bits.
constexpr int COUNT_BITS = 20;
constexpr float PEAK_MASS = 1 << 24;

DEV u64 count_of(u64 bin) { return bin & ((1 << COUNT_BITS) - 1); }
DEV u64 mass_of(u64 bin) { return bin >> COUNT_BITS; }

// A candidate orders as its score does, and the lower token wins a tie. Zero is no candidate.
DEV u64 candidate(float score, int token) { return (u64)key_of(score + 0.f) << 32 | (u32)~token; }
DEV float score_of(u64 candidate) { return value_of(candidate >> 32); }

DEV u64 best_gathered(const u64* candidates, int n_ranks, int n_rows, int row) {
  u64 best = 0;
  for (int i = threadIdx.x % 32; i < n_ranks * BLOCKS; i += 32)
    best = max(best, candidates[(i / BLOCKS * n_rows + row) * BLOCKS + i % BLOCKS]);
  return warp_max(best);
}

DEV void publish(u64 best, u64* candidates, int row) {
  __shared__ u64 of_warps[THREADS / 32];
  best = warp_max(best);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = best;
  __syncthreads();
  best = warp_max(of_warps[threadIdx.x % (THREADS / 32)]);
  if (threadIdx.x == 0) candidates[row * BLOCKS + blockIdx.x] = best;
}

DEV u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

DEV float gumbel(u64 seed, int position, int token) {
  constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;
  const u32 bits = mix(mix(mix(seed) + position * GOLDEN) + token * GOLDEN) >> 32;
  return -logf(-log1pf(-fminf((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
}

struct Row {
  SeqSpan seq;
  const RequestRecord& request;
  int index, position, n_rows;
  bool live, sampled;

  DEV Row(const SeqSpan* seqs, const RequestRecord* records) : seq(seqs[blockIdx.z]), request(records[seq.req_index]) {
    index = seq.first_row + blockIdx.y, position = seq.position + blockIdx.y, n_rows = gridDim.y * gridDim.z;
    live = (int)blockIdx.y < seq.n_live, sampled = live && request.temperature > 0;
  }

  DEV float nats_below(float peak, float score) const { return (peak - score) / request.temperature; }

  DEV bool cuts_by_count() const { return request.top_k > 0; }
  DEV bool cuts_by_mass() const { return request.top_p < 1; }
};

DEV int depth_of(float nats) { return nats * STEPS < DEEPEST + 1 ? (int)(nats * STEPS) : DEEPEST + 1; }

// One row's gathered histogram, summed over the ranks. A thread holds four bins.
struct Histogram {
  u64 bins[4] = {}, before, total = 0;
  struct Found {
    int bin;
    u64 before, through;
  };

  DEV Histogram(const u64* gathered, int n_ranks, const Row& row) {
    __shared__ u64 of_warps[THREADS / 32];
    const int lane = threadIdx.x % 32;
    for (int rank = 0; rank < n_ranks; rank++)
      UNROLL for (int i = 0; i < 4; i++)
        bins[i] += gathered[(rank * row.n_rows + row.index) * BINS + 4 * threadIdx.x + i];
    const u64 own = bins[0] + bins[1] + bins[2] + bins[3];
    u64 running = own;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const u64 lower = shfl(running, (lane - step) & 31);
      if (lane >= step) running += lower;
    }
    __syncthreads();
    if (lane == 31) of_warps[threadIdx.x / 32] = running;
    __syncthreads();
    before = running - own;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
      total += of_warps[warp];
      if (warp < (int)threadIdx.x / 32) before += of_warps[warp];
    }
  }

  // The bin in which the running count or mass reaches `goal`, which lies between 1 and the total.
  template <u64 measure(u64)> DEV Found reach(u64 goal) const {
    __shared__ Found found;
    __syncthreads();
    u64 running = before;
    UNROLL for (int i = 0; i < 4; i++) {
      if (measure(running) < goal && measure(running + bins[i]) >= goal)
        found = {4 * (int)threadIdx.x + i, running, running + bins[i]};
      running += bins[i];
    }
    __syncthreads();
    return found;
  }
};

// What the first `n_rounds` histograms tell: the coarse bin that the next one refines or, after all of them, the
// greatest depth that top-k and top-p keep.
DEV int narrow(const Row& row, int n_ranks, const u64* coarse, const u64* by_count, const u64* by_mass, int n_rounds) {
  const Histogram whole(coarse, n_ranks, row);
  if (!whole.total) return 0;  // no score is finite
  int cut = DEEPEST;
  u64 kept = whole.total;
  if (row.cuts_by_count()) {
    const u64 goal = min((u64)row.request.top_k, count_of(kept));
    const auto outer = whole.reach<count_of>(goal);
    if (n_rounds == 1) return outer.bin;
    const auto inner = Histogram(by_count, n_ranks, row).reach<count_of>(goal - count_of(outer.before));
    cut = outer.bin * BINS + inner.bin, kept = outer.before + inner.through;
  }
  if (row.cuts_by_mass()) {
    const u64 goal = min((u64)(row.request.top_p * mass_of(kept)) + 1, mass_of(kept));
    const auto outer = whole.reach<mass_of>(goal);
    if (n_rounds == 2) return outer.bin;
    cut = outer.bin * BINS + Histogram(by_mass, n_ranks, row).reach<mass_of>(goal - mass_of(outer.before)).bin;
  }
  return cut;
}

#define FOR_OWN_COLUMNS(column) \
  _Pragma("unroll 4")           \
  for (int column = blockIdx.x * THREADS + threadIdx.x; column < n_columns; column += BLOCKS * THREADS)

extern "C" __global__ void __launch_bounds__(THREADS)
score(const SeqSpan* seqs, const RequestRecord* records, float* logits, int stride, int first_token, int n_columns,
      const int* drafts, const int* counts, const float* biases, const u32* masks, int mask_stride, u64* peaks,
      u64* histograms) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Row row(seqs, records);
  const RequestRecord request = row.request;
  const bool masked = masks && request.constrained;
  logits += (i64)row.index * stride;
  u64 best = 0;
  if (row.live && !request.adjusted && !masked) {
    FOR_OWN_COLUMNS(column) best = max(best, candidate(fmaxf(logits[column], -INF), first_token + column));
  } else if (row.live) {
    FOR_OWN_COLUMNS(column) {
      const int token = first_token + column;
      float x = logits[column];
      if (request.adjusted) {
        int count = counts[row.seq.req_index * n_columns + column];
        for (int i = 0; i < row.position - request.length; i++)
          count += ONE_GENERATED * (drafts[blockIdx.z * MAX_DRAFTS + i] == token);
        if (count) x = x > 0 ? x / request.repetition_penalty : x * request.repetition_penalty;
        if (count >= ONE_GENERATED) x -= count / ONE_GENERATED * request.frequency_penalty + request.presence_penalty;
        x += biases[row.seq.req_index * n_columns + column];
      }
      if (masked && !(masks[row.index * mask_stride + token / 32] >> token % 32 & 1)) x = -INF;
      logits[column] = x;
      best = max(best, candidate(fmaxf(x, -INF), token));  // fmaxf turns a NaN into -INF
    }
  }
  publish(best, peaks, row.index);
  if (blockIdx.x < ROUNDS)
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
      histograms[(blockIdx.x * row.n_rows + row.index) * BINS + bin] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
histogram(const SeqSpan* seqs, const RequestRecord* records, const float* scores, int stride, int first_token,
          int n_columns, int n_ranks, const u64* peaks, const u64* coarse, const u64* by_count, const u64* by_mass,
          int round, u64* totals) {
  __shared__ u64 bins[BINS];
  let_next_kernel_start();
  const Row row(seqs, records);
  const bool needed = row.sampled && ((round != 2 && row.cuts_by_count()) || (round != 1 && row.cuts_by_mass()));
  wait_for_previous_kernel();
  if (!needed) return;
  const float peak = score_of(best_gathered(peaks, n_ranks, row.n_rows, row.index));
  const int outer = round ? narrow(row, n_ranks, coarse, by_count, by_mass, round) : 0;
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
  __syncthreads();
  FOR_OWN_COLUMNS(column) {
    const float nats = row.nats_below(peak, scores[(i64)row.index * stride + column]);
    const int depth = depth_of(nats);
    if (round ? depth / BINS == outer : depth <= DEEPEST)
      atomicAdd(&bins[round ? depth % BINS : depth / BINS],
                (u64)(u32)rintf(__expf(-nats) * PEAK_MASS) << COUNT_BITS | 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    if (bins[bin]) atomicAdd(&totals[row.index * BINS + bin], bins[bin]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
gumbel_argmax(const SeqSpan* seqs, const RequestRecord* records, const float* scores, int stride, int first_token,
              int n_columns, int n_ranks, const u64* peaks, const u64* coarse, const u64* by_count, const u64* by_mass,
              u64* leaders) {
  let_next_kernel_start();
  const Row row(seqs, records);
  wait_for_previous_kernel();
  u64 best = best_gathered(peaks, n_ranks, row.n_rows, row.index);
  const float peak = score_of(best);
  if (row.sampled && fabsf(peak) < INF) {
    int cut =
        row.cuts_by_count() || row.cuts_by_mass() ? narrow(row, n_ranks, coarse, by_count, by_mass, ROUNDS) : DEEPEST;
    if (row.request.min_p > 0) cut = min(cut, depth_of(-logf(row.request.min_p)));
    best = 0;
    FOR_OWN_COLUMNS(column) {
      const int token = first_token + column;
      const float nats = row.nats_below(peak, scores[(i64)row.index * stride + column]);
      if (depth_of(nats) <= cut)
        best = max(best, candidate(gumbel(row.request.seed, row.position + 1, token) - nats, token));
    }
  }
  publish(best, leaders, row.index);
}

// Grid (rows), one warp. A padding row gets token 0.
extern "C" __global__ void choose(const u64* leaders, int n_ranks, int* picks, int stride) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 best = best_gathered(leaders, n_ranks, gridDim.x, blockIdx.x);
  if (threadIdx.x == 0) picks[blockIdx.x * stride] = best ? ~(u32)best : 0;
}
