// Gated DeltaNet's conv and delta rule: see gdn.py. A matrix's columns do not meet, so a block takes some of them, for
// one value head of one sequence. It holds them in registers, and goes through the tokens a tile at a time.
// A tree's leaf is one more token, which leaves the matrix as it was and stays out of later tokens' conv.
// Grid (DIM / COLUMNS, value heads, sequences). Macros: TAPS, those of gdn.cuh, and COLUMNS, which changes no bit.
//
// Blocks of 32 columns are quickest for few sequences, and find room beside the projection's. *Wide* ones of 128 do
// a head's conv only once, and an SM's registers hold three whole matrices instead of one.
#include "layers/gdn.cuh"

#if COLUMNS == 32
using Vector = float2;  // a thread's columns
#else
using Vector = float4;
#endif
constexpr bool WIDE = COLUMNS > 32;
constexpr int TILE = 8;
constexpr int RECENT = RING <= 16 ? 16 : RING <= 32 ? 32 : 64;  // the ring, or a tile and the conv's reach before it
static_assert(TILE + TAPS - 1 <= RECENT && RING <= RECENT);

// Outside the recurrence, LANES threads share a token. Each has some pairs of dims from each of q, k and v.
constexpr int LANES = 16, KEY_PAIRS = DIM / 2 / LANES, VALUE_PAIRS = COLUMNS / 2 / LANES;
constexpr int PAIRS = 2 * KEY_PAIRS + VALUE_PAIRS;

struct alignas(16) Token {
  float2 pairs[PAIRS][LANES];
  float beta, decay, overlap;  // overlap is k . q

  DEV const float4* q() const { return reinterpret_cast<const float4*>(pairs[0]); }
  DEV const float4* k() const { return reinterpret_cast<const float4*>(pairs[KEY_PAIRS]); }
  DEV const Vector* v() const { return reinterpret_cast<const Vector*>(pairs[2 * KEY_PAIRS]); }
};

DEV float2 across(float2 v, int mask) { return make_float2(shfl_xor(v.x, mask), shfl_xor(v.y, mask)); }
DEV float4 across(float4 v, int mask) {
  return make_float4(shfl_xor(v.x, mask), shfl_xor(v.y, mask), shfl_xor(v.z, mask), shfl_xor(v.w, mask));
}

// A sum over the keys has eight parts, and part p runs over keys 32 j + 4 p + (0..3). Parts four apart are added first,
// then two, then one. A thread holds a vector of columns for one part, or in a wide block for two that are four apart.
struct Matrix {
  enum { OWN_PARTS = WIDE ? 2 : 1, ABREAST = 4 * OWN_PARTS, ROWS = DIM / 8 * OWN_PARTS };
  enum { PITCH = DIM * sizeof(float) / sizeof(Vector) };  // ABREAST lanes hold neighbouring vectors of a row
  Vector rows[ROWS];
  const int part = threadIdx.x % 32 / ABREAST, vector = threadIdx.x / 32 * ABREAST + threadIdx.x % ABREAST;

  DEV int quad(int i) const { return i / 4 * (8 / OWN_PARTS) + part; }  // of keys
  DEV int column() const { return blockIdx.x * 4 * ABREAST + vector; }
  DEV float own(const float4* x, int i) const { return element(x[quad(i)], i % 4); }
  DEV Vector& row_in(State& state, int i) const {
    return (reinterpret_cast<Vector*>(state.matrix[4 * part]) + column())[(4 * (quad(i) - part) + i % 4) * PITCH];
  }

  DEV void load(State& state) { UNROLL for (int i = 0; i < ROWS; i++) rows[i] = row_in(state, i); }
  DEV void store(State& state) const { UNROLL for (int i = 0; i < ROWS; i++) row_in(state, i) = rows[i]; }

  DEV Vector transposed_times(const float4* x) const {
    Vector sums[OWN_PARTS] = {};
    UNROLL for (int i = 0; i < ROWS; i++) {
      Vector& sum = sums[i / 4 % OWN_PARTS];
      sum = multiply_add(own(x, i), rows[i], sum);
    }
    Vector sum = WIDE ? sums[0] + sums[OWN_PARTS - 1] : sums[0];
    UNROLL for (int mask = 16; mask >= ABREAST; mask /= 2) sum = sum + across(sum, mask);
    return sum;
  }

  DEV Vector delta(const Token& token) const {
    return times(token.beta, multiply_add(-token.decay, transposed_times(token.k()), token.v()[vector]));
  }

  // The updated matrix times q. It is worked out from the old one, so that both products run at once.
  DEV Vector answer(const Token& token, Vector delta) const {
    return multiply_add(token.overlap, delta, times(token.decay, transposed_times(token.q())));
  }

  DEV void update(const Token& token, Vector delta) {
    if (WIDE) __syncwarp();  // makes the compiler read k again, for which it has no registers
    UNROLL for (int i = 0; i < ROWS; i++) rows[i] = multiply_add(own(token.k(), i), delta, times(token.decay, rows[i]));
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

// `outputs` is fp32 [rows, value heads, DIM].
extern "C" __global__ void __maxnreg__(WIDE ? 168 : 128)
recurrence(HEAD_PARAMETERS, int n_certain, const int* n_stored, const float* weights, const float* a, const float* dt,
           float eps, Vector* outputs) {
  __shared__ Conv conv;
  __shared__ Token tile[TILE];
  const int own = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  let_next_kernel_start();

  // The sequences and the slot are from before this pass, so loading and replay happen while the projection still runs.
  const SeqSpan seq = seqs[blockIdx.z];
  if (!seq.n_live) return wait_for_previous_kernel();
  const Head head = HEAD(blockIdx.y, seq);
  const auto dim = [&](int p) {
    return 2 * ((p < 2 * KEY_PAIRS ? p % KEY_PAIRS : blockIdx.x * VALUE_PAIRS + p - 2 * KEY_PAIRS) * LANES + lane);
  };
  const auto channel = [&](int p) { return head.first_channel(p / KEY_PAIRS) + dim(p); };
  const int stored = n_stored[seq.slot * slot_stride];
  const int end = seq.position + n_nodes(seq.n_live);  // from the sequence's position on, steps count nodes
  const int certain = n_certain ? min(seq.position + n_certain, end) : 0;  // the length that the stored state gets
  const float head_a = a[head.index], head_dt = dt[head.index];
  Matrix matrix;
  if (!WIDE) matrix.load(*head.state);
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
  if (WIDE) __syncwarp(), matrix.load(*head.state);  // only now, since the loads above needed its registers
  Vector* output = outputs + ((i64)seq.first_row * gridDim.y + head.index) * Matrix::PITCH + matrix.column();

  // With a test before the first tile, the compiler would ask for the matrix only once `stored` has arrived.
  int start = stored;
  NO_UNROLL do {
    const bool replays = start < seq.position;
    const int stop = min(start + TILE, replays ? seq.position : end);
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
    }
    __syncthreads();
    if (__ballot_sync(~0u, step < stop)) conv.prepare(tile[own], position, place(), head_a, head_dt, eps);
    __syncthreads();

    if (start == 0) UNROLL for (int i = 0; i < Matrix::ROWS; i++) matrix.rows[i] = Vector{};
    NO_UNROLL for (int i = 0; i < stop - start; i++) {
      const Node taken = node_at(start + i);
      const Vector delta = matrix.delta(tile[i]);
      if (!(WIDE && replays)) {  // narrow blocks are bound by latency, and would only lose by the branch
        const Vector y = matrix.answer(tile[i], delta);  // the same in all of a column's lanes
        if (LEAVES && !replays) output[(i64)(taken.row - seq.first_row) * gridDim.y * Matrix::PITCH] = y;
        else if (!replays) *output = y, output += gridDim.y * Matrix::PITCH;
      }
      if (!taken.is_leaf) matrix.update(tile[i], delta);
      if (start + i + 1 == certain) matrix.store(*head.state);
    }
    start = stop;
  } while (start < end);
}
