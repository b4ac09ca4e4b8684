// Norms and rotates queries and keys, and caches keys and values. Padding rows are left as they are.
#include "layers/cpu/kv_cache.h"

extern "C" void sincosf(float x, float* sin, float* cos);
extern "C" float log1pf(float x);

// RoPE at one position, or with M-RoPE at one for each pair.
struct Turns {
  int n_pairs;
  bool interleaved;
  float cos[MAX_ROW_VALUES / 4], sin[MAX_ROW_VALUES / 4];

  Turns(int position, Tensor<float> frequencies, float magnitude, bool interleaved, const int* by_pair = nullptr)
      : n_pairs(frequencies.shape[0]), interleaved(interleaved) {
    for (int i = 0; i < n_pairs; i++) {
      sincosf((by_pair ? by_pair[i] : position) * frequencies[i], sin + i, cos + i);
      sin[i] *= magnitude, cos[i] *= magnitude;
    }
  }

  void operator()(float* __restrict x) const {
    const auto turn = [&](float& a, float& b, int i) INLINED {
      const float turned = a * cos[i] - b * sin[i];
      b = a * sin[i] + b * cos[i], a = turned;
    };
    if (interleaved) for (int i = 0; i < n_pairs; i++) turn(x[2 * i], x[2 * i + 1], i);
    else for (int i = 0; i < n_pairs; i++) turn(x[i], x[n_pairs + i], i);
  }
};

// Calls body(seq, row, position in the cache).
template <class Body> void for_live_rows(Tensor<int, 2> seqs, int width, int row_values, Body body) {
  parallel(seqs.shape[0] * width, row_values, [&](int task) {
    const SeqSpan seq = load<SeqSpan>(seqs[task / width]);
    if (const int offset = task % width; offset < seq.n_live) body(seq, seq.first_row + offset, seq.position + offset);
  });
}

// q, k, v and queries: [rows, heads, dim].
void rotary(Tensor<int, 2> seqs, int width, Tensor<int> positions, Tensor<int, 2> pair_positions, Tensor<float, 3> q,
            Tensor<float, 3> k, Tensor<float, 3> v, Tensor<float> q_norm, Tensor<float> k_norm, Tensor<float> v_norm,
            float eps, Tensor<float> frequencies, float magnitude, bool interleaved, float temperature_scale,
            int temperature_length, CACHE_PARAMETERS, Tensor<float, 3> queries) {
  const Cache cache = CACHE;
  const int dim = q.shape[2];
  for_live_rows(seqs, width, (q.shape[1] + 2 * k.shape[1]) * dim, [&](const SeqSpan& seq, int row, int position) {
    const Turns turn(positions[row], frequencies, magnitude, interleaved, pair_positions ? pair_positions[row] : nullptr);
    const float sharpening = 1 + temperature_scale * log1pf(positions[row] / temperature_length);
    for (int head = 0; head < q.shape[1]; head++) {
      float* query = queries[row][head];
      norm_or_copy(q[row][head], q_norm, eps, dim, query), turn(query);
      for (int c = 0; c < dim; c += LANES) store(query + c, load(query + c) * sharpening);
    }
    for (int head = 0; head < k.shape[1]; head++)
      if (u8* place = cache.row(seq, head, position)) {
        float values[MAX_ROW_VALUES];
        norm_or_copy(k[row][head], k_norm, eps, dim, values), turn(values);
        norm_or_copy(v[row][head], v_norm, eps, dim, values + dim);
        cache.encode(values, place);
      }
  });
}
KERNEL(rotary)

// In a query and in a cached row the rotated part comes first. In kv, [rows, both parts], it comes last.
void latent_rotary(Tensor<int, 2> seqs, int width, Tensor<int> positions, Tensor<float, 3> q_latent,
                   Tensor<float, 3> q_rope, Tensor<float, 2> kv, Tensor<float> norm, float eps,
                   Tensor<float> frequencies, float magnitude, CACHE_PARAMETERS, Tensor<float, 3> queries) {
  const Cache cache = CACHE;
  const int rank = q_latent.shape[2], rope_dim = q_rope.shape[2];
  for_live_rows(seqs, width, (queries.shape[1] + 1) * kv.shape[1], [&](const SeqSpan& seq, int row, int position) {
    const Turns turn(positions[row], frequencies, magnitude, true);
    const auto join = [&](const float* rope, const float* latent, Tensor<float> weight, float* joined) {
      __builtin_memcpy(joined, rope, 4 * rope_dim), turn(joined);
      norm_or_copy(latent, weight, eps, rank, joined + rope_dim);
    };
    for (int head = 0; head < queries.shape[1]; head++)
      join(q_rope[row][head], q_latent[row][head], {}, queries[row][head]);
    if (u8* place = cache.row(seq, 0, position)) {
      float values[MAX_ROW_VALUES];
      join(kv[row] + rank, kv[row], norm, values), cache.encode(values, place);
    }
  });
}
KERNEL(latent_rotary)
