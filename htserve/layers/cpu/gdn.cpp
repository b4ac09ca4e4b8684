// The Gated DeltaNet's conv, delta rule and gated norm, as layers/gdn.py describes them. A task is one value head.
#include "layers/cpu/rows.h"

#ifndef LEAVES  // how many lie beside each draft of a tree: see layers/tree.py
#define LEAVES 0
#endif

extern "C" float expf(float x);
extern "C" float log1pf(float x);

constexpr int MAX_TAPS = 9;  // as in specs/gdn.py

template <int DIM> struct Inputs {  // of one token, in a ring
  u16 qkv[3 * DIM], beta, alpha;
};

// The causal conv over a head's q, k and v.
template <int DIM> struct Conv {
  static constexpr int N = 3 * DIM / LANES;
  int n_taps, n_seen = 0;
  Floats taps[MAX_TAPS][N], recent[MAX_TAPS][N];

  // weights: [channels, taps]. `channels` are the first of its q, k and v.
  Conv(Tensor<float, 2> weights, const int* channels) : n_taps(weights.shape[1]) {
    for (int i = 0; i < N; i++) {
      const float* own = weights[channels[i * LANES / DIM] + i * LANES % DIM];
      if (n_taps == 4) {
        const auto all = load<Vector<float, 4 * LANES>>(own);
        taps[0][i] = all.even.even, taps[1][i] = all.odd.even, taps[2][i] = all.even.odd, taps[3][i] = all.odd.odd;
      } else
        for (int k = 0; k < LANES * n_taps; k++) taps[k % n_taps][i][k / n_taps] = own[k];
    }
  }

  void push(const Inputs<DIM>& inputs) {
    Floats* newest = recent[n_seen++ % n_taps];
    for (int i = 0; i < N; i++) newest[i] = widen(load<Halves>(inputs.qkv + LANES * i));
  }

  void result(float* qkv) const {
    Floats sums[N] = {};
    for (int tap = 0; tap < n_taps; tap++)
      for (int i = 0, slot = (n_seen + tap) % n_taps; i < N; i++) sums[i] += taps[tap][i] * recent[slot][i];
    for (int i = 0; i < N; i++) store(qkv + LANES * i, silu(sums[i]));
  }
};

// One token's step of a [key, value] matrix, which may be written over itself.
template <int DIM>
void delta_rule(const float* qkv, float beta, float decay, float eps, const float* before, float* after, float* output) {
  constexpr int N = min(DIM, 2 * REGISTER_BYTES) / LANES;  // vectors of columns that stay in registers
  const float *q = qkv, *k = qkv + DIM, *v = qkv + 2 * DIM;
  const float q_scale = 1 / __builtin_sqrtf((sum_of_squares(q, DIM) + eps) * DIM);
  const float k_scale = 1 / __builtin_sqrtf(sum_of_squares(k, DIM) + eps);
  for (int first = 0; first < DIM; first += N * LANES) {
    Floats delta[N] = {}, sums[N] = {};
    NO_UNROLL for (int key = 0; key < DIM; key++)
      UNROLL for (int i = 0; i < N; i++) delta[i] += k[key] * load(before + key * DIM + first + LANES * i);
    UNROLL for (int i = 0; i < N; i++) delta[i] = beta * k_scale * (load(v + first + LANES * i) - decay * k_scale * delta[i]);
    NO_UNROLL for (int key = 0; key < DIM; key++) {
      const float k_here = k[key], q_here = q[key];
      UNROLL for (int i = 0; i < N; i++) {
        const int at = key * DIM + first + LANES * i;
        const Floats state = load(before + at) * decay + k_here * delta[i];
        store(after + at, state), sums[i] += q_here * state;
      }
    }
    UNROLL for (int i = 0; i < N; i++) store(output + first + LANES * i, sums[i] * q_scale);
  }
}

// qkv, z, beta, alpha and y: [rows, ...]. matrices and rings: as Caches.gdn_heads gives them. n_stored: [slots, 1], or
// None if the states are at the sequences' first rows. The rows after a sequence's `n_certain` enter only its ring.
// With LEAVES the batch is a tree, and the leaves' inputs go to their `LeafRows`.
void recurrence(Tensor<int, 2> seqs, int n_certain, Tensor<float, 2> qkv, Tensor<float, 2> z, Tensor<float, 2> beta,
                Tensor<float, 2> alpha, int n_key_heads, int group, Tensor<float, 4> matrices, Tensor<u16, 4> rings,
                Tensor<int, 2> n_stored, Tensor<float, 2> taps, Tensor<float> a, Tensor<float> dt, Tensor<float> norm,
                float eps, Tensor<float, 2> y
#if LEAVES
                , Tensor<u8, 3> leaves
#endif
) {
  const int n_heads = matrices.shape[1], ring_rows = rings.shape[2];
  const auto run = [&]<int DIM>(const SeqSpan& seq, int first_leaf, int head) {
    const int key_head = group ? head / group : head % n_key_heads, stop = seq.position + seq.n_live;
    const int channels[] = {key_head * DIM, (n_key_heads + key_head) * DIM, (2 * n_key_heads + head) * DIM};
    const auto in_ring = [&](int position) { return rings[seq.slot][head][position % ring_rows]; };
    const auto inputs_of = [&](int row) INLINED {
      Inputs<DIM> inputs;
      for (int c = 0; c < 3 * DIM; c += LANES) store(inputs.qkv + c, narrow(load(qkv[row] + channels[c / DIM] + c % DIM)));
      inputs.beta = narrow(beta[row][head]), inputs.alpha = narrow(alpha[row][head]);
      return inputs;
    };
    const auto inputs_at = [&](int position) {
      if (position < seq.position) return position < 0 ? Inputs<DIM>{} : load<Inputs<DIM>>(in_ring(position));
      return inputs_of(seq.first_row + position - seq.position);
    };

    const int start = n_stored ? n_stored[seq.slot][0] : seq.position;
    const int first_draft = n_certain ? seq.position + n_certain : start;
    alignas(64) float drafted[DIM * DIM], convolved[3 * DIM], output[DIM];
    float* state = matrices[seq.slot][head].data;
    if (!start) __builtin_memset(state, 0, sizeof drafted);
    Conv<DIM> conv(taps, channels);
    const auto step = [&](const Inputs<DIM>& inputs, float* after) INLINED {
      conv.result(convolved);
      const float rate = widen(inputs.alpha) + dt[head], decay = expf(a[head] * (rate > 20 ? rate : log1pf(expf(rate))));
      delta_rule<DIM>(convolved, 1 / (1 + expf(-widen(inputs.beta))), decay, eps, state, after, output);
    };
    const auto finish = [&](int row) INLINED {
      norm_or_copy(output, norm, eps, DIM, output);
      for (int c = 0; c < DIM; c += LANES) store(y[row] + head * DIM + c, load(output + c) * silu(load(z[row] + head * DIM + c)));
    };
    for (int position = start - conv.n_taps + 1; position < stop; position++) {
#if LEAVES
      for (int sibling = 0; sibling < LEAVES && position > seq.position; sibling++) {
        const int row = first_leaf + (position - seq.position - 1) * LEAVES + sibling;
        const Inputs<DIM> inputs = inputs_of(row);
        alignas(64) float unused[DIM * DIM];
        conv.push(inputs), step(inputs, unused), finish(row), store(leaves[row][head], inputs);
        conv.n_seen--;  // so the next input takes its place
      }
#endif
      const Inputs<DIM> inputs = inputs_at(position);
      conv.push(inputs);
      if (position < start) continue;
      float* after = position < first_draft ? state : drafted;
      step(inputs, after);
      state = after;
      if (position >= seq.position) finish(seq.first_row + position - seq.position);
    }
    for (int position = max(seq.position, stop - ring_rows); position < stop; position++)
      store(in_ring(position), inputs_at(position));
  };

  parallel(seqs.shape[0] * n_heads, [&](int task) {
    const SeqSpan seq = load<SeqSpan>(seqs[task / n_heads]);
    const int head = task % n_heads, dim = matrices.shape[2];
    for (int row = seq.n_live; row < seq.n_rows; row++) __builtin_memset(y[seq.first_row + row] + head * dim, 0, 4 * dim);
    const int n_leaves = LEAVES * (seq.n_rows - 1), first_leaf = task / n_heads * n_leaves;
    for (int leaf = 0; leaf < n_leaves; leaf++) __builtin_memset(y[first_leaf + leaf] + head * dim, 0, 4 * dim);
    if (!seq.n_live) return;
    dim == 128  ? run.operator()<128>(seq, first_leaf, head)
    : dim == 64 ? run.operator()<64>(seq, first_leaf, head)
                : run.operator()<32>(seq, first_leaf, head);
  });
}
KERNEL(recurrence)
