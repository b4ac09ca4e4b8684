// Gated DeltaNet: see gdn.py. A block takes one value head of one run, holds its matrix in registers, and goes through
// the tokens a tile at a time. Grid (value heads, runs). Macros: DIM, TAPS, RING.
#include "layers/batch.cuh"
#include "layers/floats.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int THREADS = 2 * DIM;
constexpr int TILE = 16;               // holds any replay together with its window
constexpr int STAGED = 8;              // tokens whose inputs load at once; any replay is among the first
constexpr int CHANNELS = 3 * DIM;      // q, k, v; then come beta and alpha
constexpr int RING_ROW = CHANNELS + 8;
constexpr int HEAD_FLOATS = DIM * DIM + RING * RING_ROW / 2;
constexpr int ROW_LANES = DIM / 8;     // share a token when it is normed, with eight dims each

struct __align__(16) Token {
  float q[DIM], k[DIM], v[DIM];  // the recurrence overwrites v with its output
  float beta, decay, unused[2];
};

// A thread holds four columns, for keys 32 j + 4 part + (0..3). Eight neighbouring lanes make whole columns.
struct Matrix {
  float s[DIM / 8][4] = {};
  const int part = threadIdx.x % 8, column = threadIdx.x / 8 * 4;

  DEV int key(int i) const { return i / 4 * 32 + 4 * part + i % 4; }

  DEV void load(const float* p) {
    UNROLL for (int i = 0; i < DIM / 8; i++) {
      const float4 row = *reinterpret_cast<const float4*>(p + key(i) * DIM + column);
      s[i][0] = row.x, s[i][1] = row.y, s[i][2] = row.z, s[i][3] = row.w;
    }
  }

  DEV void save(float* p) const {
    UNROLL for (int i = 0; i < DIM / 8; i++)
      *reinterpret_cast<float4*>(p + key(i) * DIM + column) = make_float4(s[i][0], s[i][1], s[i][2], s[i][3]);
  }

  DEV void gather(float (&x)[DIM / 8], const float* p) const {
    UNROLL for (int i = 0; i < DIM / 8; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(p + key(i));
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
  }

  DEV void apply(float (&y)[4], const float (&x)[DIM / 8]) const {  // y = Sᵀx
    UNROLL for (int c = 0; c < 4; c++) y[c] = 0;
    UNROLL for (int i = 0; i < DIM / 8; i++) UNROLL for (int c = 0; c < 4; c++) y[c] = fmaf(s[i][c], x[i], y[c]);
    UNROLL for (int c = 0; c < 4; c++) y[c] = lanes_sum<8>(y[c]);
  }

  DEV void update(Token& token, bool answers) {
    const float4 own = *reinterpret_cast<const float4*>(token.v + column);
    const float v[4] = {own.x, own.y, own.z, own.w}, beta = token.beta, decay = token.decay;
    float x[DIM / 8], y[4];
    gather(x, token.k);
    apply(y, x);
    UNROLL for (int c = 0; c < 4; c++) y[c] = beta * fmaf(-decay, y[c], v[c]);
    UNROLL for (int i = 0; i < DIM / 8; i++) UNROLL for (int c = 0; c < 4; c++) s[i][c] = fmaf(x[i], y[c], decay * s[i][c]);
    if (!answers) return;
    gather(x, token.q);
    apply(y, x);
    if (part == 0) *reinterpret_cast<float4*>(token.v + column) = make_float4(y[0], y[1], y[2], y[3]);
  }
};

// A thread's two neighbouring channels of a token's inputs. No other thread touches them in the ring.
struct Channels {
  const float *first, *second;  // in the run's first row
  int row_stride;
  u32* ring;
  float taps[2][TAPS];
  u32 tail[TAPS - 1];

  DEV u32& recent(int position) const { return ring[position % RING * (RING_ROW / 2)]; }

  // Brings the next inputs from [start, stop) into the tile, through the conv unless they are beta and alpha.
  DEV void stage(Token* tile, const Run& run, int start, int stop) {
    const int channel = 2 * threadIdx.x, end = run.position + run.n_live;
    u32 x[TAPS - 1 + STAGED];
    float2 fresh[STAGED];
    UNROLL for (int i = 0; i < TAPS - 1; i++) x[i] = tail[i];
    UNROLL for (int t = 0; t < STAGED; t++) {
      const i64 at = (i64)(start + t - run.position) * row_stride;
      if (start + t < run.position) x[TAPS - 1 + t] = recent(start + t);
      else if (start + t < stop) fresh[t] = make_float2(first[at], second[at]);
      if (start + t + TILE < end && threadIdx.x % 4 == 0) prefetch_l2(first + at + (i64)TILE * row_stride);
    }
    UNROLL for (int t = 0; t < STAGED; t++) {
      if (start + t >= stop) break;
      if (start + t >= run.position) {
        x[TAPS - 1 + t] = pack(fresh[t].x, fresh[t].y);
        if (start + t >= end - RING) recent(start + t) = x[TAPS - 1 + t];
      }
      float2 y = unpack(x[TAPS - 1 + t]);
      if (channel < CHANNELS) {
        y = make_float2(0, 0);
        UNROLL for (int i = 0; i < TAPS; i++) {
          const float2 input = unpack(x[t + i]);
          y = make_float2(fmaf(taps[0][i], input.x, y.x), fmaf(taps[1][i], input.y, y.y));
        }
        y = make_float2(y.x * sigmoid(y.x), y.y * sigmoid(y.y));
      }
      reinterpret_cast<float2*>(tile + t)[threadIdx.x] = y;
    }
    UNROLL for (int i = 0; i < TAPS - 1; i++) tail[i] = x[STAGED + i];
  }
};

DEV void normalize(float* dims, float eps, float scale) {
  float x[8];
  load8(x, dims);
  scale *= rsqrtf(lanes_sum<ROW_LANES>(sum_of_squares(x)) + eps);
  UNROLL for (int i = 0; i < 8; i++) x[i] *= scale;
  save8(dims, x);
}

DEV float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
recurrence(const Run* runs, int decoding, const float* qkv, const float* z, const float* beta, const float* alpha,
           int row_stride, int n_key_heads, const float* taps, const float* a, const float* dt, const float* norm,
           float eps, const int* n_stored, float* matrices, i64 slot_stride, u16* y, int y_columns, int y_tiled) {
  __shared__ Token tile[TILE];
  const int head = blockIdx.x, channel = 2 * threadIdx.x;
  const int own_token = threadIdx.x / ROW_LANES, own_dim = threadIdx.x % ROW_LANES * 8;
  let_next_kernel_start();

  // The runs and the slot are from before this pass, so they load while the projection still runs.
  const Run run = runs[blockIdx.y];
  const int end = run.position + run.n_live, stored = run.n_live ? n_stored[run.slot * slot_stride] : end;
  const int certain = decoding ? run.position + 1 : end;
  float* saved = matrices + run.slot * slot_stride + head * HEAD_FLOATS;
  Matrix matrix;
  if (stored && run.n_live) matrix.load(saved);

  Channels channels;
  channels.row_stride = row_stride;
  channels.ring = reinterpret_cast<u32*>(saved + DIM * DIM) + threadIdx.x;
  const i64 first_row = (i64)run.first_row * row_stride;
  if (channel < CHANNELS) {
    const int kind = channel / DIM;
    const int column = (kind * n_key_heads + (kind < 2 ? head % n_key_heads : head)) * DIM + channel % DIM;
    channels.first = qkv + first_row + column, channels.second = channels.first + 1;
    UNROLL for (int i = 0; i < 2 * TAPS; i++) channels.taps[i / TAPS][i % TAPS] = taps[column * TAPS + i];
    UNROLL for (int i = 0; i < TAPS - 1; i++) {
      const int position = stored - (TAPS - 1) + i;
      channels.tail[i] = position >= 0 ? channels.recent(position) : 0;
    }
  } else {
    channels.first = beta + first_row + head, channels.second = alpha + first_row + head;
  }
  const float head_a = a[head], head_dt = dt[head];
  wait_for_previous_kernel();

  NO_UNROLL for (int start = stored; start < end; start += TILE) {
    const int stop = min(start + TILE, end), row = run.first_row + start + own_token - run.position;
    const bool answered = start + own_token >= run.position && start + own_token < stop;
    const float* own_z = z + (i64)row * row_stride + head * DIM + own_dim;
    if (answered) prefetch_l2(own_z);
    if (channel <= CHANNELS)
      NO_UNROLL for (int t = 0; start + t < stop; t += STAGED) channels.stage(tile + t, run, start + t, stop);
    __syncthreads();

    Token& token = tile[own_token];
    normalize(token.q + own_dim, eps, rsqrtf(DIM));
    normalize(token.k + own_dim, eps, 1.f);
    if (own_dim == 0) token.beta = sigmoid(token.beta), token.decay = expf(head_a * softplus(token.decay + head_dt));
    __syncthreads();

    NO_UNROLL for (int position = start; position < stop; position++) {
      matrix.update(tile[position - start], position >= run.position);
      if (position + 1 == certain) matrix.save(saved);
    }
    float gate[8], weight[8];
    if (answered) load8(gate, own_z);
    load8(weight, norm + own_dim);
    __syncthreads();

    float out[8];
    load8(out, token.v + own_dim);
    const float scale = rsqrtf(lanes_sum<ROW_LANES>(sum_of_squares(out)) / DIM + eps);
    if (answered) {
      UNROLL for (int i = 0; i < 8; i++) out[i] *= scale * weight[i] * gate[i] * sigmoid(gate[i]);
      store8(y, y_columns, y_tiled, row, head * DIM + own_dim, out);
    }
    __syncthreads();
  }

  const float zeros[8] = {};
  if (run.n_live + own_token < run.n_rows)
    store8(y, y_columns, y_tiled, run.first_row + run.n_live + own_token, head * DIM + own_dim, zeros);
}
