// From a router's logits to choices: see router.py.
// Macros: EXPERTS, USED, GROUPS, GROUPS_USED, SIGMOID, NORMALIZE, ADJUSTED, SCORE_BIAS.
#pragma once
#include "layers/batch.cuh"
#include "layers/floats.cuh"
#include "layers/moe/choices.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS;

struct Best {
  u32 key;
  int index;
};

// Strikes out the warp's largest key, the first of equals. A lane's key i has index 32 i + lane.
template <int N> DEV Best take_best(u32 (&keys)[N]) {
  const int lane = threadIdx.x % 32;
  Best own = {keys[0], lane};
  UNROLL for (int i = 1; i < N; i++) if (keys[i] > own.key) own = {keys[i], 32 * i + lane};
  const u32 key = warp_max_u32(own.key);
  const int index = warp_min_u32(own.key == key ? own.index : 32 * N);
  UNROLL for (int i = 0; i < N; i++) if (32 * i + lane == index) keys[i] = 0;
  return {key, index};
}

DEV void keep_best_groups(u32 (&keys)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  u32 merit[1] = {0}, kept = 0;
  NO_UNROLL for (int group = 0; group < GROUPS; group++) {
    u32 members[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) members[i] = (32 * i + lane) / GROUP_SIZE == group ? keys[i] : 0;
    float value = value_of(take_best(members).key);
    if (SIGMOID) value += value_of(take_best(members).key);
    if (lane == group) merit[0] = key_of(value);
  }
  for (int n = 0; n < GROUPS_USED; n++) kept |= 1u << take_best(merit).index;
  UNROLL for (int i = 0; i < PER_LANE; i++)
    if (keys[i] && !(kept >> (32 * i + lane) / GROUP_SIZE & 1)) keys[i] = 0;
}

#define ROUTING_PARAMETERS                                                                             \
  const SeqSpan *seqs, int n_seqs, const float *logits, const float *shared_logits, int logits_stride, \
      const float *score_bias, float sum_scale, float logit_scale, const float *logit_bias, const float *factors
#define ROUTING \
  Routing{seqs, n_seqs, logits, shared_logits, logits_stride, score_bias, sum_scale, logit_scale, logit_bias, factors}

// A warp takes a row. Several kernels must agree on its bits, so no product is left for the compiler to fuse.
struct Routing {
  const SeqSpan* seqs;
  int n_seqs;
  const float *logits, *shared_logits;
  int stride;
  const float* bias;
  float scale, logit_scale;
  const float *logit_bias, *factors;

  // The block fetches the router's vectors, which it may do before its wait.
  DEV void prefetch() const {
    if (const int at = 8 * threadIdx.x; at < EXPERTS) {
      if (bias) prefetch_l1(bias + at);
      if (logit_bias) prefetch_l1(logit_bias + at);
      if (factors) prefetch_l1(factors + at);
    }
  }

  // Lane n gets the row's nth choice.
  DEV Choice choose(int row) const {
    const int lane = threadIdx.x % 32;
    const float shared_logit = shared_logits ? __ldcg(shared_logits + row * stride) : INF;
    Ranking ranking = rank(row);
    int expert = 0;
    NO_UNROLL for (int nth = 0; nth < USED; nth++)
      if (const int best = take_best(ranking.keys).index; lane == nth) expert = best;
    float weight = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      if (const float score = shfl(ranking.scores[i], expert % 32); i == expert / 32 && lane < USED) weight = score;
    if (NORMALIZE) weight = __fdividef(weight, warp_sum(weight) + 1e-20f);
    if (factors) weight *= factors[expert];
    return ranking.live ? Choice{expert, lane < USED ? weight * scale : sigmoid(shared_logit)} : Choice{-1, 0.f};
  }

  // Only the expert of one choice, which takes less time.
  DEV int expert(int row, int nth) const {
    Ranking ranking = rank(row);
    int best = 0;
    if (nth < USED)
      NO_UNROLL for (int n = 0; n <= nth; n++) best = take_best(ranking.keys).index;
    return ranking.live ? best : -1;
  }

 private:
  struct Ranking {
    float scores[PER_LANE];
    u32 keys[PER_LANE];
    bool live;
  };

  DEV Ranking rank(int row) const {
    // A plain softmax keeps the logits' order, so whoever needs no weights need not wait for it.
    constexpr bool BY_LOGITS = !SIGMOID && !SCORE_BIAS && GROUPS == 1;
    const int lane = threadIdx.x % 32;
    const auto is_expert = [&](int i) { return EXPERTS % 32 == 0 || 32 * i + lane < EXPERTS; };
    float values[PER_LANE], peak = -INF, total = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      values[i] = is_expert(i) ? __ldcg(logits + row * stride + lane + 32 * i) : -INF;
    Ranking r;
    r.live = is_live(row);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (ADJUSTED && is_expert(i))
        values[i] = fmaf(values[i], logit_scale, logit_bias ? logit_bias[32 * i + lane] : 0.f);
      peak = fmaxf(peak, values[i]);
    }
    if (!SIGMOID) peak = value_of(warp_max_u32(key_of(peak)));
    UNROLL for (int i = 0; i < PER_LANE; i++)
      total += r.scores[i] = SIGMOID ? sigmoid(values[i]) : __expf(values[i] - peak);
    const float share = SIGMOID ? 1.f : __fdividef(1.f, warp_sum(total));
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      r.scores[i] = __fmul_rn(r.scores[i], share);
      r.keys[i] = !is_expert(i) ? 0 : key_of(BY_LOGITS ? values[i] : r.scores[i] + (bias ? bias[32 * i + lane] : 0.f));
    }
    if (GROUPS > 1) keep_best_groups(r.keys);
    return r;
  }

  DEV bool is_live(int row) const {
    bool found = false;
    NO_UNROLL for (int i = threadIdx.x % 32; i < n_seqs; i += 32)
      found |= u32(row - seqs[i].first_row) < seqs[i].n_live;
    return __ballot_sync(~0u, found);
  }
};
