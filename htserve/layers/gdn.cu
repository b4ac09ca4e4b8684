// Gated DeltaNet: see gdn.py. A block takes one value head of one run, holds its matrix in registers, and goes through
// the tokens a tile at a time. Grid (value heads, runs). Macros: DIM, TAPS, RING.
#include "layers/batch.cuh"
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int THREADS = 2 * DIM;
constexpr int TILE = 8;         // holds any replay, and any window
constexpr int LANES = DIM / 4;  // share a token outside the recurrence, with four dims each
constexpr int RECENT = 16;      // a tile and the conv's reach before it
static_assert(TILE + TAPS - 1 <= RECENT && RING <= RECENT);

struct Inputs {  // a ring's row, in fp16
  uint2 qkv[3][LANES];
  u32 beta_alpha, unused[3];
};

struct Token {
  float4 q[LANES], k[LANES], v[LANES];  // the recurrence overwrites v with its output
  float beta, decay, overlap;           // overlap is k . q
};

// A thread holds four columns, for keys 32 j + 4 part + (0..3). Eight neighbouring lanes make whole columns.
struct Matrix {
  float4 rows[DIM / 8];
  const int part = threadIdx.x % 8, column = threadIdx.x / 8;

  DEV int index(int i) const { return (i / 4 * 32 + 4 * part + i % 4) * LANES + column; }

  DEV float4 transposed_times(const float4* x) const {
    float4 y = {};
    UNROLL for (int i = 0; i < DIM / 8; i++) y = multiply_add(element(x[i / 4 * 8 + part], i % 4), rows[i], y);
    return make_float4(lanes_sum<8>(y.x), lanes_sum<8>(y.y), lanes_sum<8>(y.z), lanes_sum<8>(y.w));
  }

  // The output is the new matrix times q, but is worked out from the old one, so that both products run at once.
  DEV void update(Token& token) {
    const float decay = token.decay;
    const float4 v = token.v[column], known = transposed_times(token.k), answer = transposed_times(token.q);
    const float4 delta = times(token.beta, multiply_add(-decay, known, v));
    UNROLL for (int i = 0; i < DIM / 8; i++)
      rows[i] = multiply_add(element(token.k[i / 4 * 8 + part], i % 4), delta, times(decay, rows[i]));
    if (part == 0) token.v[column] = multiply_add(token.overlap, delta, times(decay, answer));
  }
};

DEV float4 silu(float4 x) { return times(x, make_float4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w))); }
DEV float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEV uint2 pack4(float4 x) { return make_uint2(pack(x.x, x.y), pack(x.z, x.w)); }

DEV float4 convolve(const Inputs* recent, const float4 (&taps)[TAPS][LANES], int kind, int position, int lane) {
  float4 y = {};
  UNROLL for (int i = 0; i < TAPS; i++) {
    const uint2 halves = recent[(u32)(position - (TAPS - 1) + i) % RECENT].qkv[kind][lane];
    const float2 low = unpack(halves.x), high = unpack(halves.y);
    const float4 tap = taps[i][lane];
    y = make_float4(fmaf(tap.x, low.x, y.x), fmaf(tap.y, low.y, y.y), fmaf(tap.z, high.x, y.z), fmaf(tap.w, high.y, y.w));
  }
  return silu(y);
}

// Held to the registers that let two blocks share an SM, it made the 27B's decode step 3% slower on an H100.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
recurrence(const Run* runs, int decoding, const float* qkv, const float* z, const float* beta, const float* alpha,
           int row_stride, int n_key_heads, const float* conv, const float* a, const float* dt, const float4* norm,
           float eps, const int* n_stored, float* slots, i64 slot_stride, u16* y, int y_columns, int y_tiled) {
  __shared__ Inputs recent[RECENT];
  __shared__ float4 taps[3][TAPS][LANES];
  __shared__ Token tile[TILE];
  const int head = blockIdx.x, own = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const auto first_column = [&](int kind) { return (kind * n_key_heads + (kind < 2 ? head % n_key_heads : head)) * DIM; };
  const auto output = [&](int row) {
    return reinterpret_cast<uint2*>(y + activation_index(y_columns, y_tiled, row, head * DIM + 4 * lane));
  };
  let_next_kernel_start();

  // The runs and the slot are from before this pass, so loading and replay happen while the projection still runs.
  const Run run = runs[blockIdx.y];
  if (run.n_live) {
    float4* saved = reinterpret_cast<float4*>(slots + run.slot * slot_stride + head * (DIM * DIM + RING * sizeof(Inputs) / 4));
    Inputs* ring = reinterpret_cast<Inputs*>(saved + DIM * LANES);
    const int stored = n_stored[run.slot * slot_stride], end = run.position + run.n_live;
    const int certain = decoding ? run.position + 1 : end;
    Matrix matrix;
    UNROLL for (int i = 0; i < DIM / 8; i++) matrix.rows[i] = saved[matrix.index(i)];
    UNROLL for (int kind = 0; kind < 3; kind++) UNROLL for (int first = 0; first < DIM * TAPS; first += THREADS) {
      const int i = min(first + (int)threadIdx.x, DIM * TAPS - 1);
      reinterpret_cast<float*>(taps[kind][i % TAPS])[i / TAPS] = conv[first_column(kind) * TAPS + i];
    }
    const float head_a = a[head], head_dt = dt[head];
    UNROLL for (int back = 0; back < RING; back += TILE) {
      const int position = run.position - 1 - min(back + own, RING - 1);
      Inputs& inputs = recent[(u32)position % RECENT];
      const Inputs& kept = ring[max(position, 0) % RING];
      UNROLL for (int kind = 0; kind < 3; kind++) inputs.qkv[kind][lane] = position < 0 ? uint2{} : kept.qkv[kind][lane];
      if (lane == 0) inputs.beta_alpha = kept.beta_alpha;
    }
    if (!stored) UNROLL for (int i = 0; i < DIM / 8; i++) matrix.rows[i] = float4{};

    NO_UNROLL for (int start = stored, stop; start < end; start = stop) {
      const bool replays = start < run.position;
      stop = replays ? run.position : min(start + TILE, end);
      const int position = start + own, row = run.first_row + position - run.position;
      Token& token = tile[own];
      Inputs& inputs = recent[position % RECENT];
      float4 gate = {};
      if (!replays) wait_for_previous_kernel();
      if (start == run.position) __syncthreads();  // the ring is read before it is written
      if (!replays && position < stop) {
        const i64 at = (i64)row * row_stride;
        const float* sources[4] = {qkv + first_column(0), qkv + first_column(1), qkv + first_column(2), z + head * DIM};
        float4 x[4];
        UNROLL for (int i = 0; i < 4; i++) x[i] = reinterpret_cast<const float4*>(sources[i] + at)[lane];
        const float4 weight = norm[lane];
        const u32 beta_alpha = pack(beta[at + head], alpha[at + head]);
        UNROLL for (int kind = 0; kind < 3; kind++) inputs.qkv[kind][lane] = pack4(x[kind]);
        inputs.beta_alpha = beta_alpha;
        gate = times(silu(x[3]), weight);
        if (position >= end - RING) {
          UNROLL for (int kind = 0; kind < 3; kind++) ring[position % RING].qkv[kind][lane] = pack4(x[kind]);
          ring[position % RING].beta_alpha = beta_alpha;
        }
        if (position + TILE < end) {
          const i64 next = at + (i64)TILE * row_stride;
          UNROLL for (int i = 0; i < 4; i++) prefetch_l2(sources[i] + next + 4 * lane);
          prefetch_l2((lane % 2 ? alpha : beta) + next + head);
        }
      }
      __syncthreads();

      if (__ballot_sync(~0u, position < stop)) {
        const float4 q = convolve(recent, taps[0], 0, position, lane), k = convolve(recent, taps[1], 1, position, lane);
        const float q_scale = rsqrtf(lanes_sum<LANES>(dot(q, q)) + eps) * rsqrtf(DIM);
        const float k_scale = rsqrtf(lanes_sum<LANES>(dot(k, k)) + eps), overlap = lanes_sum<LANES>(dot(q, k));
        token.q[lane] = times(q_scale, q), token.k[lane] = times(k_scale, k);
        token.v[lane] = convolve(recent, taps[2], 2, position, lane);
        const float2 raw = unpack(inputs.beta_alpha);
        token.beta = sigmoid(raw.x), token.decay = expf(head_a * softplus(raw.y + head_dt));
        token.overlap = overlap * q_scale * k_scale;
      }
      __syncthreads();

      NO_UNROLL for (int i = 0; i < stop - start; i++) {
        matrix.update(tile[i]);
        if (start + i + 1 == certain) UNROLL for (int j = 0; j < DIM / 8; j++) saved[matrix.index(j)] = matrix.rows[j];
      }
      __syncthreads();

      const float4 out = token.v[lane];
      const float scale = rsqrtf(lanes_sum<LANES>(dot(out, out)) / DIM + eps);
      if (!replays && position < stop) *output(row) = pack4(times(scale, times(out, gate)));
    }
  }

  wait_for_previous_kernel();
  if (run.n_live + own < run.n_rows) *output(run.first_row + run.n_live + own) = uint2{};
}
