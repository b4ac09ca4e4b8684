// The collectives, through host memory. All but `sum_rows` are exact, and move three 32-bit words in a cell.
#include "distributed/row_sums.cuh"

constexpr int WORDS = 3;  // as in exchange.py

// A tensor is `n` words, and need not be a whole number of cells.
DEV Cell read_cell(const u32* x, int i, int n) {
  u64 words[WORDS];
  UNROLL for (int w = 0; w < WORDS; w++) words[w] = i + w < n ? x[i + w] : 0;
  return make_ulonglong2(words[0] | (words[2] & 0xffff) << 32, words[1] | words[2] >> 16 << 32);
}

DEV u32 word_of(Cell data, int w) { return w == 0 ? data.x : w == 1 ? data.y : data.x >> 32 | data.y >> 32 << 16; }

DEV void write_cell(u32* x, int i, int n, Cell data) {
  UNROLL for (int w = 0; w < WORDS; w++)
    if (i + w < n) x[i + w] = word_of(data, w);
}

// Offers x to all, and calls `take(i, cells)` with every rank's words from i on.
template <class Take> DEV void swap_with_all(const Group& group, const u32* x, int n, Take take) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  u32 epoch = group.epochs->to_all[lane()];
  for (int i = WORDS * lane(); i < n; i += WORDS * LANES) {
    const Cell mine = read_cell(x, i, n);
    Cell cells[SIZE];
    group.offer(mine, ++epoch);
    group.collect(cells, mine, epoch);
    take(i, cells);
  }
  group.epochs->to_all[lane()] = epoch;
}

extern "C" __global__ void all_reduce(GROUP_PARAMETERS, u32* x, int n) {
  swap_with_all(GROUP, x, n, [&](int i, const Cell (&cells)[SIZE]) {
    UNROLL for (int w = 0; w < WORDS; w++) {
      float sum = __uint_as_float(word_of(cells[0], w));
      UNROLL for (int r = 1; r < SIZE; r++) sum += __uint_as_float(word_of(cells[r], w));
      if (i + w < n) x[i + w] = __float_as_uint(sum);
    }
  });
}

extern "C" __global__ void sum_rows(ROWS_PARAMETERS) {
  ROWS.sum([](const Piece&) {}, [&](const Piece& piece, const Pairs& sums) {
    float* row = x + piece.row * n_columns;
    piece.for_pairs([&](int p, int column) { *reinterpret_cast<float2*>(row + column) = sums[p]; });
  });
}

extern "C" __global__ void all_gather(GROUP_PARAMETERS, const u32* x, int n, u32* gathered) {
  swap_with_all(GROUP, x, n, [&](int i, const Cell (&cells)[SIZE]) {
    UNROLL for (int r = 0; r < SIZE; r++) write_cell(gathered + (size_t)r * n, i, n, cells[r]);
  });
}

extern "C" __global__ void send_to(GROUP_PARAMETERS, const u32* x, int n, int to) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Link& link = shared->links[rank][to];
  u32 epoch = epochs->sent[to][lane()];
  for (int i = WORDS * lane(); i < n; i += WORDS * LANES) {
    epoch++;
    GROUP.await(link.receipts + lane(), epoch - 2);
    store_to_host(&link.outbox.buffers[epoch % 2][lane()], stamped(read_cell(x, i, n), epoch));
  }
  epochs->sent[to][lane()] = epoch;
}

extern "C" __global__ void receive_from(GROUP_PARAMETERS, u32* x, int n, int source) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Link& link = shared->links[source][rank];
  u32 epoch = epochs->received[source][lane()];
  for (int i = WORDS * lane(); i < n; i += WORDS * LANES) {
    epoch++;
    write_cell(x, i, n, GROUP.await(&link.outbox.buffers[epoch % 2][lane()], epoch));
    store_to_host(link.receipts + lane(), stamped(make_ulonglong2(0, 0), epoch));
  }
  epochs->received[source][lane()] = epoch;
}
