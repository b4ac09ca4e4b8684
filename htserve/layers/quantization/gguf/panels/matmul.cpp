#include "layers/quantization/gguf/panels/matmul.h"

// x: [tokens, columns]. y: [tokens, the parts' padded rows].
void product(Tensor<i64, 2> parts, Tensor<float, 2> x, Tensor<u8, 2> scratch, Tensor<float, 2> y) {
  const Job job = {0, 0, int(x.shape[0])};
  const Input input(parts, &job, 1, x.shape[1], scratch, [&](Job, int t) { return x[t]; });
  multiply(parts, &job, 1, input, [&](Job, int t) { return y[t]; });
}
KERNEL(product)

// Each head has a matrix of its own. x and y: [tokens, heads, ...].
void head_products(Tensor<i64, 2> parts, Tensor<float, 3> x, Tensor<u8, 2> scratch, Tensor<float, 3> y) {
  const int n_tokens = x.shape[0], n_heads = x.shape[1];
  Job* jobs = static_cast<Job*>(__builtin_alloca(n_heads * sizeof(Job)));
  for (int head = 0; head < n_heads; head++) jobs[head] = {head, head * n_tokens, n_tokens};
  const Input input(parts, jobs, n_heads, x.shape[2], scratch, [&](Job job, int t) { return x[t][job.matrix]; });
  multiply(parts, jobs, n_heads, input, [&](Job job, int t) { return y[t][job.matrix]; });
}
KERNEL(head_products)

// The same with the matrices transposed, so that x runs along their rows, of which they have whole panels.
void transposed_head_products(Tensor<i64, 2> parts, Tensor<float, 3> x, Tensor<float, 3> y) {
  const Part part = *Parts(parts).first;
  const int n_columns = y.shape[2], block = part.format->block_columns, n_blocks = n_columns / block;
  parallel(x.shape[1] * n_blocks, [&](int task) {
    const int head = task / n_blocks, first = task % n_blocks * block;
    Floats weights[MAX_BLOCK];
    float rows[LANES][MAX_BLOCK];
    for (int panel = 0; panel < part.n_panels(); panel++) {
      part.format->dequantize(part.panel(head, panel, n_columns) + part.format->panel_bytes(first), weights);
      for (int c = 0; c < block; c++)
        for (int row = 0; row < LANES; row++) rows[row][c] = weights[c][row];
      for (int t = 0; t < x.shape[0]; t++)
        for (int c = 0; c < block; c += LANES) {
          Floats sum = panel ? load(y[t][head] + first + c) : 0;
          for (int row = 0; row < LANES; row++) sum += load(rows[row] + c) * x[t][head][LANES * panel + row];
          store(y[t][head] + first + c, sum);
        }
    }
  });
}
KERNEL(transposed_head_products)

// The product with some panels of the one part. One that it lacks gives zeros.
void select(Tensor<i64, 2> parts, Tensor<int> panels, Tensor<float, 2> x, Tensor<u8, 2> scratch, Tensor<float, 2> y) {
  const Part part = *Parts(parts).first;
  const Job job = {0, 0, int(x.shape[0])};
  const Input input(parts, &job, 1, x.shape[1], scratch, [&](Job, int t) { return x[t]; });
  parallel(panels.shape[0], [&](int i) {
    for (int start = 0; start < job.n_tokens; start += TOKEN_TILE) {
      const int n_tokens = min(TOKEN_TILE, job.n_tokens - start);
      const void* tokens = input.from_token(part.format, start);
      Floats sums[TOKEN_TILE] = {};
      if (panels[i] < part.n_panels())
        part.format->multiply(part.panel(0, panels[i], input.n_columns), 1, input.n_groups, tokens, n_tokens, sums);
      for (int t = 0; t < n_tokens; t++) store(y[start + t] + LANES * i, sums[t]);
    }
  });
}
KERNEL(select)

// The rows `ids - first_row` of the one part, and zeros where it has no such row.
void lookup(Tensor<i64, 2> parts, Tensor<int> ids, int first_row, Tensor<float, 2> y) {
  const Part part = *Parts(parts).first;
  const int n_columns = y.shape[1], block = part.format->block_columns;
  parallel(ids.shape[0], [&](int i) {
    const int row = ids[i] - first_row;
    if (row < 0 || row >= part.n_rows) return void(__builtin_memset(y[i], 0, 4 * n_columns));
    Floats weights[MAX_BLOCK];
    for (int first = 0; first < n_columns; first += block) {
      part.format->dequantize(part.panel(0, row / LANES, n_columns) + part.format->panel_bytes(first), weights);
      for (int c = 0; c < min(block, n_columns - first); c++) y[i][first + c] = weights[c][row % LANES];
    }
  });
}
KERNEL(lookup)

// GGUF blocks, [matrices, rows, bytes] -> their panels, [matrices, panels, bytes], which must hold zeros.
void repack(const Format* format, Tensor<u8, 3> rows, Tensor<u8, 3> panels) {
  const int n_panels = panels.shape[1], n_bytes = rows.shape[2], n_odd = format->block_bytes % 4;
  const int odd_at = format->odd_last ? format->block_bytes - n_odd : 0;
  parallel(panels.shape[0] * n_panels, [&](int task) {
    const int matrix = task / n_panels, first = task % n_panels * LANES, n_rows = min<int>(LANES, rows.shape[1] - first);
    const u8* from = rows[matrix][first];
    u8* to = panels[matrix][task % n_panels];
    const auto interleave = [&]<class Field>(Field, int at) {
      for (int row = 0; row < n_rows; row++)
        store(to + LANES * at + sizeof(Field) * row, load<Field>(from + row * rows.strides[1] + at));
    };
    for (int at = 0, size; at < n_bytes; at += size) {
      size = n_odd && at % format->block_bytes == odd_at ? n_odd : format->word_bytes;
      size == 4 ? interleave(u32(), at) : size == 2 ? interleave(u16(), at) : interleave(u8(), at);
    }
  });
}
KERNEL(repack)
