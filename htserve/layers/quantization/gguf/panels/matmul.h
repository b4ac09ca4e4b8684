// Multiplies matrices in panels by rows of floats.
#pragma once
#include "cpu/kernel.h"
#include "layers/quantization/gguf/panels/format.h"

constexpr int MAX_TOKENS = 256;  // whose sums a thread holds at once
constexpr int MAX_BLOCK = 256;   // columns

// A row of the table that matrices.py makes. The parts of a product share its input, and lie side by side in its result.
struct Part {
  const Format* format;
  const u8* data;
  i64 n_rows, matrix_bytes;  // of each matrix, if it is a stack of them

  int n_panels() const { return ceil_div(n_rows, LANES); }
  const u8* panel(int matrix, int index, int n_columns) const {
    return data + matrix * matrix_bytes + index * format->panel_bytes(n_columns);
  }
};

struct Parts {
  const Part* first;
  int count;

  Parts(Tensor<i64, 2> table) : first(reinterpret_cast<Part*>(table.data)), count(table.shape[0]) {}
  const Part* begin() const { return first; }
  const Part* end() const { return first + count; }
};

// The tokens that go through one matrix of the stacks. Its input lies from token `first` on.
struct Job {
  int matrix, first, n_tokens;
};

INLINE QuantizedGroup quantize(Floats low, Floats high) {
  const float peak = max_lanes(max(abs(low), abs(high))), scale = peak / 127;
  const float inverse = peak > 1e-30f ? 127 / peak : 0;
  QuantizedGroup group;
  const Floats halves[] = {low, high};
  UNROLL for (int i = 0; i < 2; i++) {
    const Ints quants = round(halves[i] * inverse);
    store(group.quads + 4 * i, convert<Vector<i8>>(quants));
    group.half_sums[i] = scale * sum_lanes(convert<Floats>(quants));
  }
  group.scale = scale + 0 * sum_lanes(low + high);  // a NaN must not get lost
  group.sum = group.half_sums[0] + group.half_sums[1];
  return group;
}

// The tokens of all jobs, in the forms that the parts need. matrices.py sizes the `scratch` that holds them.
struct Input {
  int n_columns, n_groups;
  QuantizedGroup* quantized = nullptr;
  FloatGroup* floats = nullptr;

  // row(job, t) is that token's input.
  template <class Row>
  Input(Parts parts, const Job* jobs, int n_jobs, int n_columns, Tensor<u8, 2> scratch, Row row)
      : n_columns(n_columns), n_groups(ceil_div(n_columns, GROUP)) {
    for (const Part& part : parts)
      if (!part.format->floats) quantized = reinterpret_cast<QuantizedGroup*>(scratch.data);
    for (const Part& part : parts)
      if (part.format->floats)
        floats = reinterpret_cast<FloatGroup*>(quantized ? (u8*)(quantized + scratch.shape[0] * n_groups) : scratch.data);
    const int n_tokens = n_jobs ? jobs[n_jobs - 1].first + jobs[n_jobs - 1].n_tokens : 0;
    parallel(n_tokens, n_columns, [&](int token) {
      int low = 0;
      for (int high = n_jobs, middle; middle = (low + high) / 2, high - low > 1;)
        (jobs[middle].first <= token ? low : high) = middle;
      put(jobs[low], token - jobs[low].first, row(jobs[low], token - jobs[low].first));
    });
  }

  const void* from_token(const Format* format, i64 token) const {
    return format->floats ? (const void*)(floats + token * n_groups) : quantized + token * n_groups;
  }

 private:
  void put(Job job, int t, const float* x) const {
    const int tile = t / TOKEN_TILE * TOKEN_TILE, width = min(TOKEN_TILE, job.n_tokens - tile);
    i64 at = i64(job.first + tile) * n_groups + t - tile;
    for (int c = 0; c < n_columns; c += GROUP, at += width) {
      const Floats low = load(x + c, n_columns - c), high = load(x + c + LANES, n_columns - c - LANES);
      if (quantized) quantized[at] = quantize(low, high);
      if (floats) store(floats[at].values, low), store(floats[at].values + LANES, high);
    }
  }
};

// result(job, t) is where that token's product goes. Each part's is padded with zeros to whole panels.
template <class Result> void multiply(Parts parts, const Job* jobs, int n_jobs, const Input& x, Result result) {
  int n_panels = 0;
  for (const Part& part : parts) n_panels += part.n_panels();
  const int unit = n_jobs && jobs[0].n_tokens > TOKEN_TILE && n_jobs * n_panels > 8 * pool->n_threads ? STRIP : 1;
  parallel_runs(ceil_div(n_jobs * n_panels, unit), [&](int first, int stop) {
    Floats sums[STRIP * MAX_TOKENS];
    stop = min(stop * unit, n_jobs * n_panels);
    for (int at = first * unit, n; at < stop; at += n) {
      const Job job = jobs[at / n_panels];
      const Part* part = parts.first;
      int panel = at % n_panels;
      while (panel >= part->n_panels()) panel -= part++->n_panels();
      n = min(min(STRIP, stop - at), part->n_panels() - panel);
      for (int start = 0; start < job.n_tokens; start += MAX_TOKENS) {
        const int n_tokens = min(MAX_TOKENS, job.n_tokens - start);
        for (int i = 0; i < n * n_tokens; i++) sums[i] = 0;
        const void* input = x.from_token(part->format, job.first + start);
        part->format->multiply(part->panel(job.matrix, panel, x.n_columns), n, x.n_groups, input, n_tokens, sums);
        for (int t = 0; t < n_tokens; t++)
          for (int p = 0; p < n; p++) store(result(job, start + t) + LANES * (at % n_panels + p), sums[p * n_tokens + t]);
      }
    }
  });
}
