// Chooses each token's experts as `Chooser` in layers/moe/router.py does.
#include "layers/cpu/rows.h"

extern "C" float expf(float x);

constexpr int MAX_EXPERTS = 1024, MAX_GROUPS = 32;  // as in specs/moe.py

struct Choice {
  int expert;
  float weight;
};

// The first of the highest values, which is then struck out.
static int take_best(float* values, int n) {
  int best = 0;
  for (int i = 1; i < n; i++)
    if (values[i] > values[best]) best = i;
  return values[best] = -INFINITY, best;
}

static void score(const float* logits, int n, bool is_sigmoid, float* scores) {
  float peak = -INFINITY, total = 0;
  for (int i = 0; i < n; i++) peak = max(peak, logits[i]);
  for (int i = 0; i < n; i += LANES) {
    const Floats x = load(logits + i, n - i), each = is_sigmoid ? sigmoid(x) : exp(x - peak);
    store(scores + i, each), total += sum_lanes(LANE < n - i ? each : 0);
  }
  for (int i = 0; i < n && !is_sigmoid; i++) scores[i] /= total;
}

// Strikes out the experts of all groups but the best. A group's merit is that of its `n_judged` best experts.
static void keep_groups(float* merits, int size, int n_groups, int n_kept, int n_judged) {
  float of_group[MAX_GROUPS] = {}, members[MAX_EXPERTS];
  bool kept[MAX_GROUPS] = {};
  for (int group = 0; group < n_groups; group++) {
    __builtin_memcpy(members, merits + group * size, 4 * size);
    for (int i = 0; i < n_judged; i++) of_group[group] += merits[group * size + take_best(members, size)];
  }
  for (int i = 0; i < n_kept; i++) kept[take_best(of_group, n_groups)] = true;
  for (int i = 0; i < n_groups * size; i++)
    if (!kept[i / size]) merits[i] = -INFINITY;
}

void choose(Tensor<int, 2> seqs, int width, Tensor<float, 2> logits, Tensor<float, 2> shared_logits, float logit_scale,
            Tensor<float> logit_bias, bool is_sigmoid, Tensor<float> bias, int n_groups, int n_groups_used,
            bool normalize, float scale, Tensor<float> factors, Tensor<int, 3> choices) {
  const int n_experts = logits.shape[1], n_used = choices.shape[1] - 1;
  parallel(seqs.shape[0] * width, n_experts * n_used, [&](int task) {
    const SeqSpan seq = load<SeqSpan>(seqs[task / width]);
    const int offset = task % width, row = seq.first_row + offset;
    if (offset >= seq.n_rows) return;
    Choice* chosen = reinterpret_cast<Choice*>(choices[row].data);
    if (offset >= seq.n_live) {
      for (int i = 0; i <= n_used; i++) chosen[i] = {-1, 0};
      return;
    }
    float scores[MAX_EXPERTS], merits[MAX_EXPERTS], total = 0;
    for (int i = 0; i < n_experts; i++) scores[i] = logits[row][i] * logit_scale + (logit_bias ? logit_bias[i] : 0);
    score(scores, n_experts, is_sigmoid, scores);
    for (int i = 0; i < n_experts; i++) merits[i] = scores[i] + (bias ? bias[i] : 0);
    if (n_groups > 1) keep_groups(merits, n_experts / n_groups, n_groups, n_groups_used, 1 + is_sigmoid);
    for (int i = 0; i < n_used; i++) {
      const int expert = take_best(merits, n_experts);
      chosen[i] = {expert, scores[expert]}, total += scores[expert];
    }
    for (int i = 0; i < n_used; i++)
      chosen[i].weight *= (normalize ? scale / (total + 1e-20f) : scale) * (factors ? factors[chosen[i].expert] : 1);
    chosen[n_used] = {0, shared_logits ? 1 / (1 + expf(-shared_logits[row][0])) : 1};
  });
}
KERNEL(choose)
