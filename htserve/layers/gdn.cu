// Gated DeltaNet's conv and delta rule: see gdn.py. A matrix's columns do not meet, so a block takes 32 of them, for
// one value head of one sequence. It holds them in registers, and goes through the tokens a tile at a time.
// A tree's leaf is one more token, which leaves the matrix as it was and stays out of later tokens' conv.
// Grid (DIM / 32, value heads, sequences). Macros: TAPS, and those of gdn.cuh.
#include "layers/gdn.cuh"

constexpr int TILE = 8;
constexpr int RECENT = RING <= 16 ? 16 : RING <= 32 ? 32 : 64;  // the ring, or a tile and the conv's reach before it
static_assert(TILE + TAPS - 1 <= RECENT && RING <= RECENT);

// Outside the recurrence, LANES threads share a token. Each has some pairs of q's dims, as many of k's, and one of v's.
constexpr int LANES = 16, KEY_PAIRS = DIM / 2 / LANES, PAIRS = 2 * KEY_PAIRS + 1;

struct alignas(16) Token {
  float2 pairs[PAIRS][LANES];
  float beta, decay, overlap;  // overlap is k . q

  DEV const float4* q() const { return reinterpret_cast<const float4*>(pairs[0]); }
  DEV const float4* k() const { return reinterpret_cast<const float4*>(pairs[KEY_PAIRS]); }
  DEV const float2* v() const { return pairs[2 * KEY_PAIRS]; }
};

// A thread holds a pair of columns, for keys 32 j + 4 part + (0..3). Eight neighbouring lanes make whole columns.
struct Matrix {
  float2 rows[DIM / 8];
  const int part = threadIdx.x % 8, pair = threadIdx.x / 8;

  DEV int index(int i) const { return (i / 4 * 32 + 4 * part + i % 4) * DIM / 2 + blockIdx.x * LANES + pair; }
  DEV float own(const float4* x, int i) const { return element(x[i / 4 * 8 + part], i % 4); }

  DEV float2 transposed_times(const float4* x) const {
    float2 y = {};
    UNROLL for (int i = 0; i < DIM / 8; i++) y = multiply_add(own(x, i), rows[i], y);
    return make_float2(lanes_sum<8>(y.x), lanes_sum<8>(y.y));
  }

  // Returns the new matrix times q, which is worked out from the old one, so that both products run at once.
  DEV float2 update(const Token& token, bool is_leaf) {
    const float2 known = transposed_times(token.k()), answer = transposed_times(token.q());
    const float2 delta = times(token.beta, multiply_add(-token.decay, known, token.v()[pair]));
    if (!is_leaf) UNROLL for (int i = 0; i < DIM / 8; i++)
      rows[i] = multiply_add(own(token.k(), i), delta, times(token.decay, rows[i]));
    return multiply_add(token.overlap, delta, times(token.decay, answer));
  }
};

// The conv, and the inputs that it reads. It lies in shared memory.
struct Conv {
  float2 taps[PAIRS][TAPS][LANES];
  enum { PLACES = RECENT + (LEAVES ? TILE : 0) };
  u32 recent[PLACES][PAIRS][LANES], beta_alpha[PLACES];  // fp16, by position, and then a tile's leaves

  DEV void prepare(Token& token, int position, int own_place, float a, float dt, float eps) const {
    const int lane = threadIdx.x % LANES;
    float2 y[PAIRS] = {};
    UNROLL for (int p = 0; p < PAIRS; p++) {
      UNROLL for (int i = 0; i < TAPS; i++) {
        const u32 place = LEAVES && i == TAPS - 1 ? own_place : (u32)(position - (TAPS - 1) + i) % RECENT;
        const float2 x = unpack(recent[place][p][lane]), tap = taps[p][i][lane];
        y[p] = make_float2(fmaf(tap.x, x.x, y[p].x), fmaf(tap.y, x.y, y[p].y));
      }
      y[p] = make_float2(silu(y[p].x), silu(y[p].y));
    }
    const auto product = [](const float2* left, const float2* right) {
      float sum = 0;
      UNROLL for (int p = 0; p < KEY_PAIRS; p++) sum = fmaf(left[p].x, right[p].x, fmaf(left[p].y, right[p].y, sum));
      return lanes_sum<LANES>(sum);
    };
    const float2 *q = y, *k = y + KEY_PAIRS, raw = unpack(beta_alpha[LEAVES ? own_place : position % RECENT]);
    const float scales[3] = {rsqrtf(product(q, q) + eps) * rsqrtf(DIM), rsqrtf(product(k, k) + eps), 1};
    UNROLL for (int p = 0; p < PAIRS; p++) token.pairs[p][lane] = times(scales[p / KEY_PAIRS], y[p]);
    token.overlap = product(q, k) * scales[0] * scales[1];
    token.beta = sigmoid(raw.x), token.decay = expf(a * softplus(raw.y + dt));
  }
};

// Blocks this small find room beside the projection's. With 64 columns the 27B's step took 4% longer on an H100.
// `outputs` is fp32 [rows, value heads, DIM].
extern "C" __global__ void __maxnreg__(128)
recurrence(HEAD_PARAMETERS, int n_certain, const int* n_stored, const float* weights, const float* a, const float* dt,
           float eps, float2* outputs) {
  __shared__ Conv conv;
  __shared__ Token tile[TILE];
  const int own = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  let_next_kernel_start();

  // The sequences and the slot are from before this pass, so loading and replay happen while the projection still runs.
  const SeqSpan seq = seqs[blockIdx.z];
  if (!seq.n_live) return wait_for_previous_kernel();
  const Head head = HEAD(blockIdx.y, seq);
  const auto dim = [&](int p) { return 2 * ((p < 2 * KEY_PAIRS ? p % KEY_PAIRS : blockIdx.x) * LANES + lane); };
  const auto channel = [&](int p) { return head.first_channel(p / KEY_PAIRS) + dim(p); };
  const int stored = n_stored[seq.slot * slot_stride];
  const int end = seq.position + n_nodes(seq.n_live);  // from the sequence's position on, steps count nodes
  const int certain = n_certain ? min(seq.position + n_certain, end) : 0;  // the length that the stored state gets
  const float head_a = a[head.index], head_dt = dt[head.index];
  float2* saved = reinterpret_cast<float2*>(head.state->matrix);
  Matrix matrix;
  UNROLL for (int i = 0; i < DIM / 8; i++) matrix.rows[i] = saved[matrix.index(i)];
  UNROLL for (int first = 0; first < TAPS; first += TILE) UNROLL for (int p = 0; p < PAIRS; p++) {
    const int i = (first + own) % TAPS;
    conv.taps[p][i][lane] = make_float2(weights[channel(p) * TAPS + i], weights[(channel(p) + 1) * TAPS + i]);
  }
  UNROLL for (int back = 0; back < RING; back += TILE) {
    const int position = seq.position - 1 - min(back + own, RING - 1);
    const Inputs& kept = head.state->ring[max(position, 0) % RING];
    UNROLL for (int p = 0; p < PAIRS; p++)
      conv.recent[(u32)position % RECENT][p][lane] = position < 0 ? 0 : kept.qkv[p / KEY_PAIRS][dim(p) / 2];
    conv.beta_alpha[(u32)position % RECENT] = kept.beta_alpha;
  }
  float2* output = outputs + ((i64)seq.first_row * gridDim.y + head.index) * DIM / 2 + blockIdx.x * LANES + matrix.pair;
  if (!stored) UNROLL for (int i = 0; i < DIM / 8; i++) matrix.rows[i] = float2{};

  NO_UNROLL for (int start = stored, stop; start < end; start = stop) {
    const bool replays = start < seq.position;
    stop = min(start + TILE, replays ? seq.position : end);
    const auto node_at = [&](int step) { return Node(seq, blockIdx.z, LEAVES && replays ? 0 : step - seq.position); };
    const int step = start + own;
    const Node node = node_at(step);
    const int position = LEAVES && !replays ? seq.position + node.level : step;
    const auto place = [&] { return node.is_leaf ? RECENT + own : position % RECENT; };
    if (start == seq.position) __syncthreads(), wait_for_previous_kernel();  // new inputs take the oldest ones' place
    if (!replays && step < stop) {
      const i64 at = (i64)node.row * row_stride;
      float2 x[PAIRS];
      UNROLL for (int p = 0; p < PAIRS; p++) x[p] = *reinterpret_cast<const float2*>(qkv + at + channel(p));
      conv.beta_alpha[place()] = pack(beta[at + head.index], alpha[at + head.index]);
      UNROLL for (int p = 0; p < PAIRS; p++) conv.recent[place()][p][lane] = pack(x[p].x, x[p].y);
      if (!LEAVES && step + TILE < end) {
        const float* line = lane < PAIRS ? qkv + channel(lane) : (lane % 2 ? alpha : beta) + head.index;
        prefetch_l2(line + at + (i64)TILE * row_stride);
      }
    }
    __syncthreads();
    if (__ballot_sync(~0u, step < stop)) conv.prepare(tile[own], position, place(), head_a, head_dt, eps);
    __syncthreads();

    NO_UNROLL for (int i = 0; i < stop - start; i++) {
      const Node taken = node_at(start + i);
      const float2 y = matrix.update(tile[i], taken.is_leaf);
      if (LEAVES && !replays) output[(i64)(taken.row - seq.first_row) * gridDim.y * (DIM / 2)] = y;
      else if (!replays) *output = y, output += gridDim.y * DIM / 2;  // the same from all of a column's lanes
      if (start + i + 1 == certain) UNROLL for (int j = 0; j < DIM / 8; j++) saved[matrix.index(j)] = matrix.rows[j];
    }
  }
}
