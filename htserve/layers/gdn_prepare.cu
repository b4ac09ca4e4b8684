// The part of the chunked delta rule that needs no state: see gdn_chunked.py. A block takes one chunk of one key head.
// Its warps convolve q, k and each value head's v, and then each works out a value head's small matrices.
// Grid (chunks, key heads, sequences). Macros: TAPS, WARPS, PER_KEY (value heads), and those of gdn_chunks.cuh.
#include "layers/gdn_chunks.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int OWN = DIM / 32;         // a lane's dims
constexpr float LEAST_LOG_DECAY = -30;  // as good as none, and it keeps the differences of their sums precise

template <class T> struct alignas(OWN * sizeof(T)) Dims {
  T at[OWN];
};

// One chunk of a sequence. Its inputs are the pass's rows, and before those the ring's.
struct Chunk {
  SeqSpan seq;
  Span span;
  int start, row_stride;

  DEV i64 offset(int position) const { return (i64)(seq.first_row + position - seq.position) * row_stride; }

  // The conv and SiLU of a head's q, k or v.
  DEV void convolve(Dims<float> (&y)[CHUNK], const Head& head, int kind, const float* qkv, const float* weights) const {
    const int dim = threadIdx.x % 32 * OWN, channel = head.first_channel(kind) + dim, oldest = start - (TAPS - 1);
    Dims<float> x[CHUNK + TAPS - 1] = {};
    UNROLL for (int t = 0; t < CHUNK + TAPS - 1; t++)
      if (oldest + t >= seq.position && oldest + t < span.end)
        x[t] = *reinterpret_cast<const Dims<float>*>(qkv + offset(oldest + t) + channel);
    if (oldest < seq.position) UNROLL for (int t = 0; t < CHUNK + TAPS - 1; t++) {
      if (oldest + t < max(span.first - (TAPS - 1), 0) || oldest + t >= seq.position) continue;
      const u16* kept = reinterpret_cast<const u16*>(head.state->ring[(oldest + t) % RING].qkv[kind]) + dim;
      UNROLL for (int d = 0; d < OWN; d++) x[t].at[d] = to_float(kept[d]);
    }
    UNROLL for (int d = 0; d < OWN; d++) {
      float taps[TAPS];
      UNROLL for (int i = 0; i < TAPS; i++) taps[i] = weights[(channel + d) * TAPS + i];
      UNROLL for (int t = 0; t < CHUNK + TAPS - 1; t++) x[t].at[d] = to_float(to_half(x[t].at[d]));  // as in the ring
      UNROLL for (int t = 0; t < CHUNK; t++) {
        float sum = 0;
        UNROLL for (int i = 0; i < TAPS; i++) sum = fmaf(taps[i], x[t + i].at[d], sum);
        y[t].at[d] = silu(sum);
      }
    }
  }

  // A token's beta, and the logarithm of its decay. Outside the span both are zero, so it leaves the state alone.
  DEV float2 gates(int position, const Head& head, const float* beta, const float* alpha, float a, float dt) const {
    if (!span.has(position)) return {};
    const float2 raw = unpack(position < seq.position ? head.state->ring[position % RING].beta_alpha
                                                      : pack(beta[offset(position)], alpha[offset(position)]));
    return make_float2(sigmoid(raw.x), fmaxf(a * softplus(raw.y + dt), LEAST_LOG_DECAY));
  }
};

DEV Dims<u16> rounded(const Dims<float>& x, float scale) {
  Dims<u16> halves;
  UNROLL for (int d = 0; d < OWN; d++) halves.at[d] = to_half(scale * x.at[d]);
  return halves;
}

// x k^T, as multiply_add() leaves it.
DEV void overlaps(float (&c)[2][4], const u16 (&x)[CHUNK][PITCH], const Keys& keys) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int d = 0; d < DIM; d += 16) {
    u32 a[4];
    ldmatrix4(a, &x[lane % 16][d + lane / 16 * 8]);
    multiply_add(c, a, &keys.k[0][d], PITCH);
  }
}

// Lanes t and t + 16 hold token t's gates. A delta is beta times its token's error less what earlier deltas explain:
// (I + lower) deltas = beta errors. So `solve` is that matrix's inverse times beta, by forward substitution.
DEV void write_matrices(Values& out, const Keys& keys, float2 gates, float (&lower)[CHUNK][CHUNK]) {
  const int lane = threadIdx.x % 32, token = lane % CHUNK;
  float log_decay = gates.y;
  UNROLL for (int step = 1; step < CHUNK; step *= 2) {
    const float earlier = shfl(log_decay, max(token - step, 0));
    if (token >= step) log_decay += earlier;
  }
  out.before[token] = __expf(log_decay), out.after[token] = __expf(shfl(log_decay, CHUNK - 1) - log_decay);

  float kk[2][4] = {}, qk[2][4] = {};
  overlaps(kk, keys.k, keys), overlaps(qk, keys.q, keys);
  __syncwarp();  // `lower` may have served another head
  UNROLL for (int n = 0; n < 2; n++) UNROLL for (int e = 0; e < 4; e++) {
    const int i = lane / 4 + e / 2 * 8, j = 8 * n + lane % 4 * 2 + e % 2;
    const float gap = shfl(log_decay, i) - shfl(log_decay, j), decay = j <= i ? __expf(gap) : 0.f;
    lower[i][j] = shfl(gates.x, i) * decay * kk[n][e];
    out.mix[i][j] = to_half(decay * qk[n][e]);
  }
  __syncwarp();

  float column[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i++) {
    column[i] = i == token ? gates.x : 0.f;
    UNROLL for (int j = 0; j < i; j++) column[i] = fmaf(-lower[i][j], column[j], column[i]);
    out.solve[i][token] = to_half(column[i]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
prepare(HEAD_PARAMETERS, SPAN_PARAMETERS, const float* weights, const float* a, const float* dt, float eps,
        u64* n_saturated) {
  __shared__ Keys own_keys;
  __shared__ float lower[WARPS][CHUNK][CHUNK];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, place = blockIdx.z * n_chunks + blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const SeqSpan seq = seqs[blockIdx.z];
  const Span span(seq, n_stored, slot_stride);
  const Chunk chunk = {seq, span, span.start_of(first_chunk + blockIdx.x), row_stride};
  if (chunk.start >= span.end) return;
  const auto value_head = [&](int nth) { return GROUP ? blockIdx.y * PER_KEY + nth : nth * n_key_heads + blockIdx.y; };
  keys += place * n_key_heads + blockIdx.y, values += place * n_key_heads * PER_KEY;

  NO_UNROLL for (int job = warp; job < 2 + PER_KEY; job += WARPS) {
    const Head head = HEAD(value_head(max(job - 2, 0)), seq);
    Dims<float> y[CHUNK];
    chunk.convolve(y, head, min(job, 2), qkv, weights);
    const auto store = [&](u16* row, Dims<u16> halves) { reinterpret_cast<Dims<u16>*>(row)[lane] = halves; };
    if (job < 2) UNROLL for (int t = 0; t < CHUNK; t++) {
      float squares = 0;
      UNROLL for (int d = 0; d < OWN; d++) squares = fmaf(y[t].at[d], y[t].at[d], squares);
      const Dims<u16> normed = rounded(y[t], rsqrtf(warp_sum(squares) + eps));
      store((job ? own_keys.k : own_keys.q)[t], normed), store((job ? keys->k : keys->q)[t], normed);
    }
    else UNROLL for (int t = 0; t < CHUNK; t++) {
      store(values[head.index].v[t], rounded(y[t], 1));
      UNROLL for (int d = 0; d < OWN; d++) count_saturated(n_saturated, y[t].at[d]);
    }
  }
  __syncthreads();

  NO_UNROLL for (int nth = warp; nth < PER_KEY; nth += WARPS) {
    const Head head = HEAD(value_head(nth), seq);
    const int h = head.index;
    const float2 gates = chunk.gates(chunk.start + lane % CHUNK, head, beta + h, alpha + h, a[h], dt[h]);
    write_matrices(values[h], own_keys, gates, lower[warp]);
  }
}
