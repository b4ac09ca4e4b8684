// From a router's logits to choices: see router.py. A warp takes a row. Grid (width / WARPS, sequences).
// Macros: EXPERTS, USED, GROUPS, GROUPS_USED, SIGMOID, NORMALIZE, ADJUSTED, FACTORS, CHOICE_BYTES.
#include "layers/batch.cuh"
#include "layers/floats.cuh"
#include "layers/moe/choices.cuh"

static_assert(sizeof(Choice) == CHOICE_BYTES);  // as router.py allocates it

constexpr int WARPS = 4, PER_LANE = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS;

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

extern "C" __global__ void __launch_bounds__(32 * WARPS)
choose(const SeqSpan* seqs, const float* logits, const float* shared_logits, int stride, const float* bias, float scale,
       float logit_scale, const float* logit_bias, const float* factors, Choice* choices) {
  __shared__ float all_scores[WARPS][32 * PER_LANE];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, in_seq = blockIdx.x * WARPS + warp;
  let_next_kernel_start();
  float biases[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) biases[i] = bias && 32 * i + lane < EXPERTS ? bias[32 * i + lane] : 0.f;
  wait_for_previous_kernel();

  const SeqSpan seq = seqs[blockIdx.y];
  const int row = seq.first_row + in_seq;
  if (in_seq >= seq.n_live) {
    if (in_seq < seq.n_rows && lane < CHOICES) choices[row * CHOICES + lane] = {-1, 0.f};
    return;
  }
  const float shared_logit = shared_logits ? shared_logits[row * stride] : INF;
  float scores[PER_LANE], peak = -INF, total = 0;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    scores[i] = 32 * i + lane < EXPERTS ? logits[row * stride + 32 * i + lane] : -INF;
    if (ADJUSTED && 32 * i + lane < EXPERTS)
      scores[i] = fmaf(scores[i], logit_scale, logit_bias ? logit_bias[32 * i + lane] : 0.f);
    peak = fmaxf(peak, scores[i]);
  }
  if (!SIGMOID) peak = value_of(warp_max_u32(key_of(peak)));
  UNROLL for (int i = 0; i < PER_LANE; i++)
    total += scores[i] = SIGMOID ? sigmoid(scores[i]) : __expf(scores[i] - peak);
  const float share = SIGMOID ? 1.f : 1 / warp_sum(total);

  u32 keys[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const float score = all_scores[warp][32 * i + lane] = scores[i] * share;
    keys[i] = 32 * i + lane < EXPERTS ? key_of(score + biases[i]) : 0;
  }
  if (GROUPS > 1) keep_best_groups(keys);
  int expert = 0;
  UNROLL for (int nth = 0; nth < USED; nth++) {
    const int best = take_best(keys).index;
    if (lane == nth) expert = best;
  }
  __syncwarp();
  float weight = lane < USED ? all_scores[warp][expert] : 0.f;
  if (NORMALIZE) weight /= warp_sum(weight) + 1e-20f;
  if (FACTORS) weight *= factors[expert];
  if (lane < CHOICES) choices[row * CHOICES + lane] = {expert, lane < USED ? weight * scale : sigmoid(shared_logit)};
}
