// Takes a state through the chunks that gdn_prepare.cu left: see gdn_chunked.py. A warp holds 16 of its columns,
// transposed, as tensor-core sums. So every result is laid out as the next product's A operand, and stays in registers.
// Grid (DIM / 16 / WARPS, value heads, sequences). Macros: WARPS, and those of gdn_chunks.cuh.
#include "layers/gdn_chunks.cuh"

constexpr int STAGES = 3;

struct Stage {
  Keys keys;
  Values values;
};

template <class T> DEV void request(T& shared, const T& global) {
  UNROLL for (int at = 0; at < sizeof(T) / 16; at += 32 * WARPS)
    if (const int word = at + threadIdx.x; word < sizeof(T) / 16)
      copy_async16(reinterpret_cast<uint4*>(&shared) + word, reinterpret_cast<const uint4*>(&global) + word, true);
}

// A [16, 16] result, whose halves these are, as an A operand.
DEV void to_operand(u32 (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = pack(left[0], left[1]), a[1] = pack(left[2], left[3]);
  a[2] = pack(right[0], right[1]), a[3] = pack(right[2], right[3]);
}

// Of the token that a lane's sum [n][e] belongs to.
DEV int token_of(int n, int e) { return 8 * n + threadIdx.x % 4 * 2 + e % 2; }

// Leaves the chunk's outputs, transposed.
DEV void advance(float (&state)[DIM / 8][4], const Stage& chunk, int first_column, float (&outputs)[2][4]) {
  const int lane = threadIdx.x % 32;
  const auto& [keys, values] = chunk;
  u32 a[4], v[4];
  float errors[2][4] = {}, deltas[2][4] = {};
  UNROLL for (int d = 0; d < DIM / 16; d++) {
    to_operand(a, state[2 * d], state[2 * d + 1]);
    multiply_add(errors, a, &keys.k[0][16 * d], PITCH), multiply_add(outputs, a, &keys.q[0][16 * d], PITCH);
  }
  ldmatrix4_transposed(v, &values.v[lane % 8 + lane / 16 * 8][first_column + lane / 8 % 2 * 8]);
  UNROLL for (int n = 0; n < 2; n++) UNROLL for (int e = 0; e < 4; e++) {
    const float2 pair = unpack(v[2 * n + e / 2]);
    errors[n][e] = fmaf(-values.before[token_of(n, e)], errors[n][e], e % 2 ? pair.y : pair.x);
    outputs[n][e] *= values.before[token_of(n, e)];
  }
  to_operand(a, errors[0], errors[1]);
  multiply_add(deltas, a, values.solve[0], CHUNK);
  to_operand(a, deltas[0], deltas[1]);
  multiply_add(outputs, a, values.mix[0], CHUNK);

  UNROLL for (int n = 0; n < 2; n++) UNROLL for (int e = 0; e < 4; e++) deltas[n][e] *= values.after[token_of(n, e)];
  to_operand(a, deltas[0], deltas[1]);
  UNROLL for (int d = 0; d < DIM / 8; d += 2) {
    u32 k[4];
    ldmatrix4_transposed(k, &keys.k[lane % 16][8 * d + lane / 16 * 8]);
    UNROLL for (int n = 0; n < 2; n++) {
      UNROLL for (int e = 0; e < 4; e++) state[d + n][e] *= values.before[CHUNK - 1];
      mma(state[d + n], a[0], a[1], a[2], a[3], k[2 * n], k[2 * n + 1]);
    }
  }
}

// `outputs` is fp32 [rows, value heads, DIM].
extern "C" __global__ void __launch_bounds__(32 * WARPS) scan(HEAD_PARAMETERS, SPAN_PARAMETERS, float* outputs) {
  __shared__ Stage stages[STAGES];
  const int lane = threadIdx.x % 32, first_column = 16 * (blockIdx.x * WARPS + threadIdx.x / 32);
  wait_for_previous_kernel();  // it lets no kernel start early, whose waiting blocks would only crowd its own
  const SeqSpan seq = seqs[blockIdx.z];
  const Span span(seq, n_stored, slot_stride);
  const int start = span.start_of(first_chunk), count = min(n_chunks, (span.end - start + CHUNK - 1) / CHUNK);
  if (count <= 0) return;
  const Head head = HEAD(blockIdx.y, seq);
  const auto ask_for = [&](int chunk) {
    if (const int place = blockIdx.z * n_chunks + chunk; chunk < count) {
      request(stages[chunk % STAGES].keys, keys[place * n_key_heads + head.first_channel(0) / DIM]);
      request(stages[chunk % STAGES].values, values[place * gridDim.y + head.index]);
    }
    commit_copies();
  };
  UNROLL for (int chunk = 0; chunk < STAGES - 1; chunk++) ask_for(chunk);

  const auto column_of = [&](int e) { return first_column + lane / 4 + e / 2 * 8; };
  const auto saved = [&](int d, int e) -> float& { return head.state->matrix[token_of(d, e)][column_of(e)]; };
  float state[DIM / 8][4] = {};
  if (span.first || first_chunk) UNROLL for (int d = 0; d < DIM / 8; d++)
    UNROLL for (int e = 0; e < 4; e++) state[d][e] = saved(d, e);

  NO_UNROLL for (int chunk = 0; chunk < count; chunk++) {
    wait_copies<STAGES - 2>();
    __syncthreads();
    ask_for(chunk + STAGES - 1);
    float own[2][4] = {};
    advance(state, stages[chunk % STAGES], first_column, own);
    UNROLL for (int n = 0; n < 2; n++) UNROLL for (int e = 0; e < 4; e++) {
      const int row = start + CHUNK * chunk + token_of(n, e) - seq.position;
      if (row >= 0 && row < seq.n_live)
        outputs[((i64)(seq.first_row + row) * gridDim.y + head.index) * DIM + column_of(e)] = rsqrtf(DIM) * own[n][e];
    }
  }
  UNROLL for (int d = 0; d < DIM / 8; d++) UNROLL for (int e = 0; e < 4; e++) saved(d, e) = state[d][e];
}
