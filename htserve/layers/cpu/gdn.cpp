// The Gated DeltaNet's conv, delta rule and gated norm, as layers/gdn.py describes them. A task is one value head.
#include "layers/cpu/rows.h"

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
void recurrence(Tensor<int, 2> seqs, int n_certain, Tensor<float, 2> qkv, Tensor<float, 2> z, Tensor<float, 2> beta,
                Tensor<float, 2> alpha, int n_key_heads, int group, Tensor<float, 4> matrices, Tensor<u16, 4> rings,
                Tensor<int, 2> n_stored, Tensor<float, 2> taps, Tensor<float> a, Tensor<float> dt, Tensor<float> norm,
                float eps, Tensor<float, 2> y) {
  const int n_heads = matrices.shape[1], ring_rows = rings.shape[2];
  const auto run = [&]<int DIM>(const SeqSpan& seq, int head) {
    const int key_head = group ? head / group : head % n_key_heads, stop = seq.position + seq.n_live;
    const int channels[] = {key_head * DIM, (n_key_heads + key_head) * DIM, (2 * n_key_heads + head) * DIM};
    const auto in_ring = [&](int position) { return rings[seq.slot][head][position % ring_rows]; };
    const auto inputs_at = [&](int position) {
      if (position < seq.position) return position < 0 ? Inputs<DIM>{} : load<Inputs<DIM>>(in_ring(position));
      const int row = seq.first_row + position - seq.position;
      Inputs<DIM> inputs;
      for (int c = 0; c < 3 * DIM; c += LANES) store(inputs.qkv + c, narrow(load(qkv[row] + channels[c / DIM] + c % DIM)));
      inputs.beta = narrow(beta[row][head]), inputs.alpha = narrow(alpha[row][head]);
      return inputs;
    };

    const int start = n_stored ? n_stored[seq.slot][0] : seq.position;
    const int first_draft = n_certain ? seq.position + n_certain : start;
    alignas(64) float drafted[DIM * DIM], convolved[3 * DIM], output[DIM];
    float* state = matrices[seq.slot][head].data;
    if (!start) __builtin_memset(state, 0, sizeof drafted);
    Conv<DIM> conv(taps, channels);
    for (int position = start - conv.n_taps + 1; position < stop; position++) {
      const Inputs<DIM> inputs = inputs_at(position);
      conv.push(inputs);
      if (position < start) continue;
      conv.result(convolved);
      const float rate = widen(inputs.alpha) + dt[head], decay = expf(a[head] * (rate > 20 ? rate : log1pf(expf(rate))));
      float* after = position < first_draft ? state : drafted;
      delta_rule<DIM>(convolved, 1 / (1 + expf(-widen(inputs.beta))), decay, eps, state, after, output);
      state = after;
      if (position < seq.position) continue;
      const int row = seq.first_row + position - seq.position;
      norm_or_copy(output, norm, eps, DIM, output);
      for (int c = 0; c < DIM; c += LANES) store(y[row] + head * DIM + c, load(output + c) * silu(load(z[row] + head * DIM + c)));
    }
    for (int position = max(seq.position, stop - ring_rows); position < stop; position++)
      store(in_ring(position), inputs_at(position));
  };

  parallel(seqs.shape[0] * n_heads, [&](int task) {
    const SeqSpan seq = load<SeqSpan>(seqs[task / n_heads]);
    const int head = task % n_heads, dim = matrices.shape[2];
    for (int row = seq.n_live; row < seq.n_rows; row++) __builtin_memset(y[seq.first_row + row] + head * dim, 0, 4 * dim);
    if (!seq.n_live) return;
    dim == 128 ? run.operator()<128>(seq, head) : dim == 64 ? run.operator()<64>(seq, head) : run.operator()<32>(seq, head);
  });
}
KERNEL(recurrence)
