// Flash attention over the paged cache: see paged_attention.py. Grid (query groups * splits, KV heads, sequences).
//
// A *query* is one pair of row and query head. A block takes 16 a warp, all of one KV head, so a verify window reads
// each cached row once. Split s takes tiles s, s + n_splits, ... counted from the request's first token, and a tile
// that a query may not see adds exact zeros. So a query's bits depend on neither its window nor its neighbours.
//
// A key of over 256 values is too long for one warp's registers. With HALVED, two warps share 16 queries: each takes
// half of the key, they add their scores, and each takes half of the value.
//
// A tree's leaf must find its own key where its draft's is. So the tile that holds that place is attended to once more
// for each such leaf, with the leaf's row put there, while all other queries add zeros.
//
// Macros: KEY_DIM, VALUE_DIM, HALVED, WARPS, TILE (16 or 32 tokens), STAGES, those of kv_cache.cuh, and the fields of
// `Sight`: WINDOW (0 for none), CAUSAL, FIRST. With HORIZONS, a pass may say how far each row sees: see `ImageRows`.
// With tree.cuh's LEAVES, `fresh` holds the leaves' rows.
#include "layers/kv_cache.cuh"
#include "layers/tree.cuh"

constexpr int PITCH = ROW_VALUES + 8;  // of a tile's fp16 rows; the padding spares ldmatrix bank conflicts
constexpr int STAGE_PITCH = QUANTIZED ? ROW_BYTES : 2 * PITCH;
constexpr int PARTIAL = VALUE_DIM + 4;
constexpr int TEAM = HALVED ? 2 : 1, OWN_KEY = KEY_DIM / TEAM;
// Halves are whole blocks. Of an odd number, both warps take the middle one and write the same result.
constexpr int OWN_VALUE = (VALUE_DIM / KV_BLOCK + TEAM - 1) / TEAM * KV_BLOCK, SECOND_HALF = VALUE_DIM - OWN_VALUE;
constexpr int QUERIES = 16 * WARPS / TEAM;

// How many of the tokens that this rank caches lie before all that a query at this position sees.
DEV int n_expired(int position) { return n_cached(WINDOW ? max(position + 1 - WINDOW, FIRST) : FIRST); }

DEV int own_half() { return threadIdx.x / 32 % TEAM; }

DEV void add_partners_scores(float (&scores)[TILE / 8][4]) {
  __shared__ float4 halves[TILE / 8][32 * WARPS];
  UNROLL for (int n = 0; n < TILE / 8; n++)
    halves[n][threadIdx.x] = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
  __syncthreads();
  UNROLL for (int n = 0; n < TILE / 8; n++) {
    const float4 other = halves[n][threadIdx.x ^ 32];
    scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
  }
}

// Streams one split's tiles through shared memory, STAGES - 1 ahead of their use. A ring's tile may start with tokens
// that later ones have replaced. No query sees those.
struct Tiles {
  const u8* pages;
  i64 page_bytes;
  const int* page_table;
  const u8* fresh;
  SeqSpan seq;
  int n_tokens, step;
  int index, page;  // this lane's token in the next tile to request; its page is looked up a tile ahead
  int n_requested = 0, n_taken = 0;

  DEV void look_up() { page = RING ? seq.slot : index < n_tokens ? page_table[index / SHARE_TOKENS] : -1; }

  DEV void request() {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = index - lane;
    u8* stage = dynamic_shared<u8>() + n_requested++ % STAGES * TILE * STAGE_PITCH;
    if (first < n_tokens) {
      const auto row_of = [&](int token) {
        return pages + row_offset(page_bytes, max(shfl(page, token), 0), blockIdx.y, first + token);
      };
      const u8* first_row = row_of(0) + warp * ROW_BYTES;
      UNROLL for (int i = 0; i < TILE; i += WARPS) {
        const int token = i + warp;
        // A tile lies in one page if the rank's share of a page is whole tiles.
        const u8* row = SHARE_TOKENS % TILE ? row_of(token) : first_row + i * ROW_BYTES;
        const int ahead = first + token - seq.position;
        if (RING && !LEAVES && fresh && ahead >= 0 && first + token < n_tokens)
          row = fresh + fresh_offset(seq.first_row + ahead, gridDim.y, blockIdx.y);
        UNROLL for (int at = 0; at < ROW_BYTES; at += 512)
          if (at + 16 * lane < ROW_BYTES)
            copy_async16(stage + token * STAGE_PITCH + at + 16 * lane, row + at + 16 * lane, first + token < n_tokens);
      }
    }
    commit_copies();
    index += step;
    look_up();
  }

  DEV const u16* take() {
    if (STAGES == 1) __syncthreads(), request();  // its one stage must have been used up
    wait_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
    __syncthreads();
    if (STAGES > 1) request();
    const u8* stage = dynamic_shared<u8>() + n_taken++ % STAGES * TILE * STAGE_PITCH;
    if (!QUANTIZED) return reinterpret_cast<const u16*>(stage);

    u16* tile = reinterpret_cast<u16*>(dynamic_shared<u8>() + STAGES * TILE * STAGE_PITCH);
    _Pragma("unroll 4") for (int i = threadIdx.x; i < TILE * ROW_VALUES / 8; i += 32 * WARPS) {
      const int token = i / (ROW_VALUES / 8), column = i % (ROW_VALUES / 8) * 8;
      *reinterpret_cast<uint4*>(tile + token * PITCH + column) = load_eight(stage + token * STAGE_PITCH, column);
    }
    __syncthreads();
    return tile;
  }
};

// A warp's 16 queries. Lane (g, t) holds queries g and g + 8, which index h tells apart.
struct Queries {
  u32 q[OWN_KEY / 16][4];
  float values[OWN_VALUE / 8][4] = {}, peak[2] = {-INF, -INF}, total[2] = {};
  int first_visible[2], n_visible[2];

  DEV void attend(const u16* tile, int first, float scale) {
    const int lane = threadIdx.x % 32;
    float scores[TILE / 8][4] = {};
    const u16* keys = tile + (lane % 8 + lane / 16 * 8) * PITCH + own_half() * OWN_KEY + lane / 8 % 2 * 8;
    UNROLL for (int d = 0; d < OWN_KEY / 16; d++) UNROLL for (int n = 0; n < TILE / 16; n++) {
      u32 k[4];
      ldmatrix4(k, keys + 16 * n * PITCH + 16 * d);
      mma(scores[2 * n], q[d][0], q[d][1], q[d][2], q[d][3], k[0], k[1]);
      mma(scores[2 * n + 1], q[d][0], q[d][1], q[d][2], q[d][3], k[2], k[3]);
    }
    if constexpr (HALVED) add_partners_scores(scores);

    u32 weights[TILE / 8][2];
    float shrink[2];
    UNROLL for (int h = 0; h < 2; h++) {
      float best = peak[h];
      UNROLL for (int n = 0; n < TILE / 8; n++) UNROLL for (int e = 0; e < 2; e++) {
        float& score = scores[n][2 * h + e];
        const int token = first + 8 * n + lane % 4 * 2 + e;
        score = token < n_visible[h] && (!(WINDOW || FIRST) || token >= first_visible[h]) ? score * scale : -INF;
        best = fmaxf(best, score);
      }
      best = fmaxf(best, shfl_xor(best, 1));
      best = fmaxf(best, shfl_xor(best, 2));
      const float base = best > -INF ? best : 0.f;
      shrink[h] = best > peak[h] ? exp2f(peak[h] - base) : 1.f;
      peak[h] = best;
      total[h] *= shrink[h];
      UNROLL for (int n = 0; n < TILE / 8; n++) {
        const float a = exp2f(scores[n][2 * h] - base), b = exp2f(scores[n][2 * h + 1] - base);
        total[h] += a + b;
        weights[n][h] = pack(a, b);
      }
    }
    if (__ballot_sync(~0u, shrink[0] != 1.f || shrink[1] != 1.f))  // rare, once the peak has been seen
      UNROLL for (int d = 0; d < OWN_VALUE / 8; d++) UNROLL for (int e = 0; e < 4; e++) values[d][e] *= shrink[e / 2];

    const u16* rows = tile + lane % 16 * PITCH + ROW_VALUES - VALUE_DIM + own_half() * SECOND_HALF + lane / 16 * 8;
    UNROLL for (int n = 0; n < TILE / 8; n += 2) UNROLL for (int d = 0; d < OWN_VALUE / 8; d += 2) {
      u32 v[4];
      ldmatrix4_transposed(v, rows + 8 * n * PITCH + 8 * d);
      mma(values[d], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[0], v[1]);
      mma(values[d + 1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[2], v[3]);
    }
  }

  // The transform is linear, so it is undone once, on the weighted sum. Lane (g, t) holds columns 8d + 2t and the next.
  DEV void undo_hadamard() {
    UNROLL for (int d = 0; d < OWN_VALUE / 8; d++) {
      butterfly(values[d][0], values[d][1]), butterfly(values[d][2], values[d][3]);
      UNROLL for (int e = 0; e < 4; e++)
        values[d][e] = butterfly_lanes(butterfly_lanes(values[d][e], 1), 2) * HADAMARD_SCALE;
    }
    UNROLL for (int d = 0; d < OWN_VALUE / 8; d += 4) UNROLL for (int e = 0; e < 4; e++) {
      butterfly(values[d][e], values[d + 1][e]), butterfly(values[d + 2][e], values[d + 3][e]);
      butterfly(values[d][e], values[d + 2][e]), butterfly(values[d + 1][e], values[d + 3][e]);
    }
  }
};

// The turns that a block's queries take at a tile: first all that need no leaf's row in it, and then each leaf. The
// deepest goes first, so that no leaf sees a place that another has used.
struct Turns {
  SeqSpan seq;
  const u8* leaves;
  int first_node, common;  // the block's live nodes lie between. The turn of all other queries has the second number.
  int nodes[2], own_keys[2], n_visible[2];

  // Among the tokens that this rank caches, or -1 if that is no leaf or another rank has its position.
  DEV int own_key(int index) const {
    const Node node(seq, blockIdx.z, index);
    const int position = seq.position + node.level;
    return node.is_leaf && index < common && is_cached(position) ? n_cached(position) : -1;
  }

  DEV void put_row(int index, u16* place) const {
    const u8* row = leaves + fresh_offset(Node(seq, blockIdx.z, index).row, gridDim.y, blockIdx.y);
    __syncthreads();
    for (int column = 8 * threadIdx.x; column < ROW_VALUES; column += 8 * 32 * WARPS)
      *reinterpret_cast<uint4*>(place + column) = load_eight(row, column);
    __syncthreads();
  }

  DEV void attend(Queries& own, const u16* tile, int first, float scale) const {
    const auto in_tile = [&](int token) { return token >= first && token < first + TILE; };
    const int last_turn = first + TILE > n_cached(seq.position) ? first_node : common;
    NO_UNROLL for (int turn = common; turn >= last_turn; turn--) {
      if (turn < common) {
        const int token = own_key(turn);
        if (!in_tile(token)) continue;
        put_row(turn, const_cast<u16*>(tile) + (token - first) * PITCH);
      }
      UNROLL for (int h = 0; h < 2; h++)
        own.n_visible[h] = turn == (in_tile(own_keys[h]) ? nodes[h] : common) ? n_visible[h] : 0;
      if (HALVED || __ballot_sync(~0u, max(own.n_visible[0], own.n_visible[1]) > first)) own.attend(tile, first, scale);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
attend(const SeqSpan* seqs, const int* horizons, const u16* queries, int n_heads, float scale, const u8* pages,
       i64 page_bytes, const int* page_tables, int table_stride, const u8* fresh, int n_splits, float* partial,
       i64 split_stride) {
  const int lane = threadIdx.x % 32, t = lane % 4, per_row = n_heads / gridDim.y, split = blockIdx.x % n_splits;
  // The last queries see the most tokens, so they start first.
  const int block_first = (gridDim.x - 1 - blockIdx.x) / n_splits * QUERIES;
  const int warp_first = block_first + threadIdx.x / (32 * TEAM) * 16;
  let_next_kernel_start();
  const SeqSpan seq = seqs[blockIdx.z];
  const auto n_visible = [&](int first, int count) {  // to the last live one of these queries
    const int row = CAUSAL ? min(level_of((first + count - 1) / per_row), seq.n_live - 1) : seq.n_live - 1;
    if (level_of(first / per_row) >= seq.n_live) return 0;
    return n_cached((HORIZONS && horizons ? horizons[seq.first_row + row] : seq.position + row) + 1);
  };
  const int block_tokens = n_visible(block_first, QUERIES), warp_tokens = n_visible(warp_first, 16);
  const int step = n_splits * TILE;
  const int start = n_expired(seq.position + level_of(block_first / per_row)) / step * step + split * TILE;
  const int* page_table = page_tables + seq.req_index * table_stride;
  Tiles tiles = {pages, page_bytes, page_table, fresh, seq, block_tokens, step, start + lane};
  tiles.look_up();
  // Tiles that earlier passes cached can be on their way before this pass's queries are ready.
  if (start + (STAGES - 2) * step + TILE > n_cached(seq.position)) wait_for_previous_kernel();
  UNROLL for (int i = 0; i < STAGES - 1; i++) tiles.request();
  wait_for_previous_kernel();

  Queries own;
  Turns turns = {seq, fresh, block_first / per_row, min((block_first + QUERIES - 1) / per_row + 1, n_nodes(seq.n_live))};
  i64 index[2];  // among all rows' heads, or -1 beyond the sequence
  UNROLL for (int h = 0; h < 2; h++) {
    const int query = warp_first + lane / 4 + 8 * h;
    const Node node(seq, blockIdx.z, query / per_row);
    index[h] = node.level < seq.n_rows ? (i64)node.row * n_heads + blockIdx.y * per_row + query % per_row : -1;
    own.first_visible[h] = n_expired(seq.position + node.level), own.n_visible[h] = n_visible(query, 1);
    turns.nodes[h] = query / per_row, turns.own_keys[h] = turns.own_key(query / per_row);
    turns.n_visible[h] = own.n_visible[h];
    const u32* source = reinterpret_cast<const u32*>(queries + index[h] * KEY_DIM + own_half() * OWN_KEY) + t;
    UNROLL for (int d = 0; d < OWN_KEY / 8; d++)
      own.q[d / 2][d % 2 * 2 + h] = own.n_visible[h] > start ? source[4 * d] : 0;
  }

  NO_UNROLL for (int first = start; first < block_tokens; first += step) {
    const u16* tile = tiles.take();
    if constexpr (LEAVES > 0) turns.attend(own, tile, first, scale);
    else if (HALVED || first < warp_tokens) own.attend(tile, first, scale);  // halves meet at the block's barrier
  }
  if (HADAMARD && warp_tokens > split * TILE) own.undo_hadamard();

  UNROLL for (int h = 0; h < 2; h++) {
    float total = own.total[h] + shfl_xor(own.total[h], 1);
    total += shfl_xor(total, 2);
    if (index[h] < 0) continue;
    float* result = partial + split * split_stride + index[h] * PARTIAL;
    if (t == 0 && own_half() == 0) result[VALUE_DIM] = total > 0 ? own.peak[h] + log2f(total) : -INF;
    if (!(total > 0)) continue;
    const float share = 1 / total;
    UNROLL for (int d = 0; d < OWN_VALUE / 8; d++)
      *reinterpret_cast<float2*>(result + own_half() * SECOND_HALF + 8 * d + 2 * t) =
          make_float2(own.values[d][2 * h] * share, own.values[d][2 * h + 1] * share);
  }
}
