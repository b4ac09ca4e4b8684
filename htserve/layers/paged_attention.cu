// Flash attention over the paged cache: see paged_attention.py. Grid (query groups * splits, KV heads, some sequences).
//
// A *query* is one pair of row and query head. A block takes 16 a warp, all of one KV head, so a verify window reads
// each cached row once. Split s takes tiles s, s + n_splits, ... counted from the request's first token, and a tile
// that a query may not see adds exact zeros. So a query's bits depend on neither its window nor its neighbours.
//
// A *job* is one split of one sequence. A short context leaves most splits empty, and a block costs time even with
// nothing to do. So with MANY_JOBS a block has one in each of several sequences. Their splits lie `spacing` apart,
// which spreads the first splits over the blocks.
//
// A key of over 256 values is too long for one warp's registers. With HALVED, two warps share 16 queries: each takes
// half of the key, they add their scores, and each takes half of the value.
//
// A tree's leaf must find its own key where its draft's is. So the tile that holds that place is attended to once more
// for each such leaf, with the leaf's row put there, while all other queries add zeros.
//
// Macros: PER_ROW (a KV head's query heads), KEY_DIM, VALUE_DIM, HALVED, MANY_JOBS, WARPS, TILE (16 or 32 tokens),
// STAGES, those of kv_cache.cuh, and the fields of `Sight`: WINDOW (0 for none), CAUSAL, FIRST. With HORIZONS, a pass
// may say how far each row sees: see `ImageRows`. With tree.cuh's LEAVES, `fresh` holds the leaves' rows.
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
  int seq_index;
  const u8* leaves;
  int first_node, common;  // the block's live nodes lie between. The turn of all other queries has the second number.
  int nodes[2], own_keys[2], n_visible[2];

  // Among the tokens that this rank caches, or -1 if that is no leaf or another rank has its position.
  DEV int own_key(int index) const {
    const Node node(seq, seq_index, index);
    const int position = seq.position + node.level;
    return node.is_leaf && index < common && is_cached(position) ? n_cached(position) : -1;
  }

  DEV void put_row(int index, u16* place) const {
    const u8* row = leaves + fresh_offset(Node(seq, seq_index, index).row, gridDim.y, blockIdx.y);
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

struct Job {
  SeqSpan seq;
  const int* horizons;
  int seq_index, split, first_query;
  int start, n_tokens;  // its first tile's first token, and how many tokens its last query sees

  DEV Job(const SeqSpan* seqs, const int* horizons, int n_splits, int spacing, int nth) : horizons(horizons) {
    seq_index = blockIdx.z + nth * gridDim.z, seq = seqs[seq_index];
    split = blockIdx.x % n_splits + nth * spacing;
    if (nth && split >= n_splits) split -= n_splits;
    first_query = (gridDim.x - 1 - blockIdx.x) / n_splits * QUERIES;  // the last see the most, so they start first
    const int step = n_splits * TILE;
    start = n_expired(seq.position + level_of(first_query / PER_ROW)) / step * step + split * TILE;
    n_tokens = n_visible(first_query, QUERIES);
  }

  DEV bool is_empty() const { return start >= n_tokens; }

  DEV int n_visible(int first, int count) const {  // to the last live one of these queries
    const int row = CAUSAL ? min(level_of((first + count - 1) / PER_ROW), seq.n_live - 1) : seq.n_live - 1;
    if (level_of(first / PER_ROW) >= seq.n_live) return 0;
    return n_cached((HORIZONS && horizons ? horizons[seq.first_row + row] : seq.position + row) + 1);
  }

  // Among all rows' heads, or -1 beyond the sequence.
  DEV int index_of(int query) const {
    const Node node(seq, seq_index, query / PER_ROW);
    return node.level < seq.n_rows ? (node.row * gridDim.y + blockIdx.y) * PER_ROW + query % PER_ROW : -1;
  }
};

// L2 would fetch a sector that is only partly written from memory, for which the merge would wait behind the next
// product's weights. So a total fills its 16 bytes, and even an empty result writes the 16 on either side of that.
DEV void store_total(float* result, float log_total) {
  *reinterpret_cast<float4*>(result + VALUE_DIM) = make_float4(log_total, 0, 0, 0);
}

DEV void store_empty(float* result) {
  store_total(result, -INF);
  *reinterpret_cast<float4*>(result) = *reinterpret_cast<float4*>(result + VALUE_DIM - 4) = float4{};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
attend(const SeqSpan* seqs, int n_seqs, const int* horizons, const u16* queries, float scale, const u8* pages,
       i64 page_bytes, const int* page_tables, int table_stride, const u8* fresh, int n_splits, int spacing,
       float* partial, i64 split_stride) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, t = lane % 4, step = n_splits * TILE;
  const auto job_at = [&](int nth) { return Job(seqs, horizons, n_splits, spacing, nth); };
  const auto result_of = [&](const Job& job, int index) {
    return partial + job.split * split_stride + (i64)index * PARTIAL;
  };

  const auto run = [&](const Job& job) {
    const SeqSpan& seq = job.seq;
    const int warp_first = job.first_query + warp / TEAM * 16, warp_tokens = job.n_visible(warp_first, 16);
    const int* page_table = page_tables + seq.req_index * table_stride;
    Tiles tiles = {pages, page_bytes, page_table, fresh, seq, job.n_tokens, step, job.start + lane};
    tiles.look_up();
    // Tiles that earlier passes cached can be on their way before this pass's queries are ready.
    UNROLL for (int i = 0; i < STAGES - 1; i++) {
      const int first = job.start + i * step;
      if (first < job.n_tokens && first + TILE > n_cached(seq.position)) wait_for_previous_kernel();
      tiles.request();
    }
    wait_for_previous_kernel();

    Queries own;
    const int last_node = (job.first_query + QUERIES - 1) / PER_ROW;
    Turns turns = {seq, job.seq_index, fresh, job.first_query / PER_ROW, min(last_node + 1, n_nodes(seq.n_live))};
    int index[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const int query = warp_first + lane / 4 + 8 * h, node = query / PER_ROW;
      index[h] = job.index_of(query);
      own.first_visible[h] = n_expired(seq.position + level_of(node)), own.n_visible[h] = job.n_visible(query, 1);
      turns.nodes[h] = node, turns.own_keys[h] = turns.own_key(node), turns.n_visible[h] = own.n_visible[h];
      const u32* source = reinterpret_cast<const u32*>(queries + (i64)index[h] * KEY_DIM + own_half() * OWN_KEY) + t;
      UNROLL for (int d = 0; d < OWN_KEY / 8; d++)
        own.q[d / 2][d % 2 * 2 + h] = own.n_visible[h] > job.start ? source[4 * d] : 0;
    }

    NO_UNROLL for (int first = job.start; first < job.n_tokens; first += step) {
      const u16* tile = tiles.take();
      if constexpr (LEAVES > 0) turns.attend(own, tile, first, scale);
      else if (HALVED || first < warp_tokens) own.attend(tile, first, scale);  // halves meet at the block's barrier
    }
    if (HADAMARD && warp_tokens > job.split * TILE) own.undo_hadamard();

    UNROLL for (int h = 0; h < 2; h++) {
      float total = own.total[h] + shfl_xor(own.total[h], 1);
      total += shfl_xor(total, 2);
      if (index[h] < 0) continue;
      float* result = result_of(job, index[h]);
      if (t == 0 && own_half() == 0) store_total(result, total > 0 ? own.peak[h] + log2f(total) : -INF);
      if (!(total > 0)) continue;
      const float share = 1 / total;
      UNROLL for (int d = 0; d < OWN_VALUE / 8; d++)
        *reinterpret_cast<float2*>(result + own_half() * SECOND_HALF + 8 * d + 2 * t) =
            make_float2(own.values[d][2 * h] * share, own.values[d][2 * h + 1] * share);
    }
  };

  const auto skip = [&](const Job& job, int thread, int n_threads) {
    wait_for_previous_kernel();
    NO_UNROLL for (int query = thread; query < QUERIES; query += n_threads) {
      const int index = job.index_of(job.first_query + query);
      if (index < 0) break;
      store_empty(result_of(job, index));
    }
  };

  let_next_kernel_start();
  if constexpr (MANY_JOBS) {
    const auto has_job = [&](int nth) { return blockIdx.z + nth * gridDim.z < n_seqs; };
    const u32 busy = __ballot_sync(~0u, has_job(lane) && !job_at(lane).is_empty());
    NO_UNROLL for (u32 left = busy; left; left &= left - 1) {
      if (left != busy) __syncthreads();  // the last job's tiles must have been used up
      run(job_at(__ffs(left) - 1));
    }
    NO_UNROLL for (int nth = warp; has_job(nth); nth += WARPS)
      if (!(busy >> nth & 1)) skip(job_at(nth), lane, 32);
  } else {
    const Job job = job_at(0);
    if (job.is_empty()) skip(job, threadIdx.x, 32 * WARPS);
    else run(job);
  }
}
