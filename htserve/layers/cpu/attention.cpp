// Flash-decoding, with the partials of layers/paged_attention.py. Tiles and splits lie at absolute positions, and a key
// that a query may not see adds an exact zero, so a row's bits do not depend on the rows beside it.
#include "layers/cpu/kv_cache.h"

extern "C" float exp2f(float x);
extern "C" float log2f(float x);

constexpr int TILE = LANES;      // keys, which are widened to fp32 once for all of a task's queries
constexpr int RUN = 4 * TILE;    // the splits take turns at runs of so many keys
constexpr int MAX_QUERIES = 48;  // of a task: pairs of a row and a head, which share a KV head
constexpr int MAX_DIM = 512;

// Lane i of the result is the sum of the lanes of vector i.
template <int N> INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (N == 1) return vectors[0];
  else {
    Vector<float, 2 * LANES> both;
    both.lo = sum_each<N / 2>(vectors), both.hi = sum_each<N / 2>(vectors + N / 2);
    return both.even + both.odd;
  }
}

struct Tile {
  alignas(64) float values[TILE][MAX_ROW_VALUES + LANES];  // the padding spreads its rows over the cache's sets
  Ints positions;                                          // -1 where it holds zeros

  void fill(const Cache& cache, const SeqSpan& seq, int head, int start, int first_seen, int last_seen) {
    for (int i = 0, position = start; i < TILE; i++, position++) {
      const u8* row = position >= first_seen && position <= last_seen ? cache.row(seq, head, position) : nullptr;
      positions[i] = row ? position : -1;
      if (row) cache.decode(row, values[i]);
      else __builtin_memset(values[i], 0, 4 * cache.shape.n_values);
    }
  }

  INLINE Floats scores(const float* query, int key_dim) const {
    constexpr int TOGETHER = REGISTER_BYTES == 64 ? 16 : 4;
    Floats sums[TILE] = {};
    UNROLL for (int first = 0; first < TILE; first += TOGETHER)
      NO_UNROLL for (int c = 0; c < key_dim; c += LANES)
        UNROLL for (int i = first; i < first + TOGETHER; i++) sums[i] += load(query + c) * load(values[i] + c);
    return sum_each<TILE>(sums);
  }
};

// One query's softmax so far.
struct Softmax {
  Floats weights, sums[MAX_DIM / LANES];
  float peak;

  void clear(int value_dim) {
    weights = 0, peak = -INFINITY;
    for (int i = 0; i < value_dim / LANES; i++) sums[i] = 0;
  }

  INLINE void add(Floats scores, const Tile& tile, int value_start, int value_dim) {
    const float new_peak = max(max_lanes(scores), peak);
    if (new_peak == -INFINITY) return;
    const Floats fading = new_peak == peak ? 1 : exp2(Floats(peak - new_peak)), added = exp2(scores - new_peak);
    weights = weights * fading + added, peak = new_peak;
    alignas(64) float each[TILE];
    store(each, added);
    asm("" : "+m"(each));  // a load broadcasts for free, and a shuffle does not
    NO_UNROLL for (int c = 0; c < value_dim; c += LANES) {
      Floats even = sums[c / LANES] * fading, odd = 0;
      UNROLL for (int i = 0; i < TILE; i += 2) {
        even += each[i] * load(tile.values[i] + value_start + c);
        odd += each[i + 1] * load(tile.values[i + 1] + value_start + c);
      }
      sums[c / LANES] = even + odd;
    }
  }

  void write(float* partial, int value_dim) const {
    const float total = sum_lanes(weights);
    partial[value_dim] = peak == -INFINITY ? peak : peak + log2f(total);
    if (peak != -INFINITY)
      for (int c = 0; c < value_dim; c += LANES) store(partial + c, sums[c / LANES] * (1 / total));
  }
};

// queries: [rows, heads, key_dim]. A cached row starts with the key and ends with the value. `Sight` has the
// three arguments after the scale. `horizons` are those of `ImageRows`, if any.
void attend(Tensor<int, 2> seqs, int width, Tensor<float, 3> queries, float scale, int window, bool causal,
            int first_seen, Tensor<int> horizons, CACHE_PARAMETERS, Tensor<float, 4> partial) {
  const Cache cache = CACHE;
  const int n_splits = partial.shape[0], key_dim = queries.shape[2], value_dim = partial.shape[3] - 4;
  const int group = queries.shape[1] / cache.n_heads(), n_blocks = ceil_div(width * group, MAX_QUERIES);
  parallel(seqs.shape[0] * n_blocks * cache.n_heads() * n_splits, [&](int task) {
    const int split = task % n_splits, kv_head = task / n_splits % cache.n_heads();
    const int block = task / n_splits / cache.n_heads(), first = block % n_blocks * MAX_QUERIES;
    const SeqSpan seq = load<SeqSpan>(seqs[block / n_blocks]);
    const int n_queries = min(MAX_QUERIES, seq.n_rows * group - first), n_live = min(n_queries, seq.n_live * group - first);
    const auto of_query = [&](Tensor<float, 3> all, int i) {
      return all[seq.first_row + (first + i) / group][kv_head * group + (first + i) % group];
    };
    const auto position = [&](int i) { return seq.position + (first + i) / group; };
    const auto oldest = [&](int i) { return max(window ? position(i) - window + 1 : 0, first_seen); };
    const auto latest = [&](int i) {
      if (horizons) return horizons[seq.first_row + (first + i) / group];
      return causal ? position(i) : seq.position + seq.n_live - 1;
    };

    Softmax softmaxes[MAX_QUERIES];
    Tile tile;
    for (int i = 0; i < n_queries; i++) softmaxes[i].clear(value_dim);
    const int newest = n_live > 0 ? latest(n_live - 1) : -1;
    for (int start = oldest(0) / TILE * TILE; start <= newest; start += TILE) {
      if (start / RUN % n_splits != split) continue;
      tile.fill(cache, seq, kv_head, start, oldest(0), newest);
      Floats scores[MAX_QUERIES];
      for (int i = 0; i < n_live; i++) {
        const auto seen = tile.positions >= oldest(i) && tile.positions <= latest(i);
        scores[i] = seen ? tile.scores(of_query(queries, i), key_dim) * scale : -INFINITY;
      }
      for (int i = 0; i < n_live; i++) softmaxes[i].add(scores[i], tile, cache.shape.n_values - value_dim, value_dim);
    }
    for (int i = 0; i < n_queries; i++) softmaxes[i].write(of_query(partial[split], i), value_dim);
  });
}
KERNEL(attend)

// Joins the splits in their order. y: [rows, heads, value_dim], or with 4 more to make it a partial of one split.
void merge(Tensor<float, 4> partial, Tensor<float> sinks, Tensor<float, 3> gates, Tensor<float, 3> y) {
  const int n_splits = partial.shape[0], n_heads = partial.shape[2], dim = partial.shape[3] - 4;
  parallel(partial.shape[1] * n_heads, n_splits * dim / 2, [&](int task) {
    const int row = task / n_heads, head = task % n_heads;
    const float sink = sinks ? sinks[head] * 1.44269504f : -INFINITY;
    float peak = sink;
    for (int split = 0; split < n_splits; split++) peak = max(partial[split][row][head][dim], peak);
    float total = sinks ? exp2f(sink - peak) : 0, *result = y[row][head];
    for (int c = 0; c < dim; c += LANES) store(result + c, Floats(0));
    for (int split = 0; split < n_splits; split++)
      if (const float* part = partial[split][row][head]; part[dim] != -INFINITY) {
        const float weight = exp2f(part[dim] - peak);
        total += weight;
        for (int c = 0; c < dim; c += LANES) store(result + c, load(result + c) + weight * load(part + c));
      }
    for (int c = 0; c < dim && total; c += LANES)
      store(result + c, load(result + c) * (1 / total) * (gates ? sigmoid(load(gates[row][head] + c)) : 1));
    if (y.shape[2] > dim) store(result + dim, Vector<float, 4>(peak + log2f(total)));
  });
}
KERNEL(merge)
