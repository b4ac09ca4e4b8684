// `draw` of layers/sampler.py, with no sort: the cut-offs are found by bisection.
#include "cpu/kernel.h"

extern "C" double log(double x);
extern "C" double log1p(double x);

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;

static u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// The tokens that are still in the draw. A gap is how far a score lies below the best, and the rest of the last
// vector has infinite ones.
struct Candidates {
  float* gaps;
  int* tokens;
  int count;

  void keep_within(float limit) {
    int n_kept = 0;
    for (int i = 0; i < count; i++) gaps[n_kept] = gaps[i], tokens[n_kept] = tokens[i], n_kept += gaps[i] <= limit;
    count = n_kept, store(gaps + count, Floats(INFINITY));
  }

  template <class Weight> float weight_within(float limit, Weight weight) const {
    Floats sums = 0;
    for (int i = 0; i < count; i += LANES) sums += load(gaps + i) <= limit ? weight(load(gaps + i)) : 0;
    return sum_lanes(sums);
  }

  // Keeps the best that together have the `wanted` weight, and their equals. Positive floats sort as their bits do.
  template <class Weight> void keep_best(float wanted, Weight weight) {
    int low = 0, high = bit_cast<int>(__FLT_MAX__);
    for (int round = 0; low < high; round++) {
      const int middle = low + (high - low) / 2;
      if (weight_within(bit_cast<float>(middle), weight) >= wanted) high = middle;
      else low = middle + 1;
      if (round == 10) keep_within(bit_cast<float>(high));  // by now most are known to be out
    }
    keep_within(bit_cast<float>(high));
  }
};

// A NaN, and a token that the mask forbids, are impossible. Returns the first of the best.
static int allow(Tensor<float> scores, Tensor<u32> mask, float* allowed) {
  Floats peaks = -INFINITY;
  Ints tokens = 0;
  for (int first = 0; first < scores.shape[0]; first += LANES) {
    const Floats x = load(&scores[first], scores.shape[0] - first);
    const Ints bits = Ints(mask ? mask[first / 32] >> first % 32 : ~0u) >> LANE & 1;
    const Floats kept = x == x && bits != 0 && first + LANE < int(scores.shape[0]) ? x : -INFINITY;
    store(allowed + first, kept);
    tokens = kept > peaks ? first + LANE : tokens, peaks = max(peaks, kept);
  }
  return __builtin_reduce_min(peaks == max_lanes(peaks) ? tokens : Ints(__INT_MAX__));
}

// scratch: [2, a vector more than the scores]. The seed comes in two halves.
void draw(Tensor<float> scores, Tensor<u32> mask, float temperature, int top_k, float top_p, float min_p, u64 seed_high,
          u64 seed_low, u64 position, Tensor<int, 2> scratch, Tensor<int> pick) {
  Candidates all = {reinterpret_cast<float*>(scratch[0]), scratch[1], int(scores.shape[0])};
  const float peak = all.gaps[pick[0] = allow(scores, mask, all.gaps)];
  if (!temperature || __builtin_isinf(peak)) return;
  for (int i = 0; i < all.count; i += LANES) store(all.gaps + i, peak - load(all.gaps + i)), store(all.tokens + i, i + LANE);

  const auto probability = [&](Floats gaps) INLINED { return exp(gaps * (-1 / temperature)); };
  if (top_k && top_k < all.count) all.keep_best(top_k, [](Floats) INLINED { return Floats(1); });
  if (top_p < 1) all.keep_best(top_p * all.weight_within(__FLT_MAX__, probability), probability);

  const u64 key = mix(mix(seed_high << 32 | seed_low) + position * GOLDEN);
  const double floor = min_p ? log(min_p) : -__DBL_MAX__, inverse = 1.0 / temperature;
  double best = -3;  // the noise is never lower
  for (int i = 0; i < all.count; i++) {
    const double scaled = -all.gaps[i] * inverse;
    const u64 bits = mix(key + all.tokens[i] * GOLDEN) >> 32;
    const double most_noise = 0.6932 * (__builtin_clzl(2 * bits + 1) - 30);  // -log(uniform), rounded up
    if (scaled + most_noise <= best || scaled < floor) continue;
    const double noisy = scaled - log(-log1p(-min((bits + 0.5) * 0x1p-32, 1 - 0x1p-24)));
    if (noisy > best) best = noisy, pick[0] = all.tokens[i];
  }
}
KERNEL(draw)
