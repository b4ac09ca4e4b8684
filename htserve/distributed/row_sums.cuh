// The all-reduce of a decode step's rows, as 20-bit floats: three to a word.
//
// Such a float is an fp32 with 11 bits of mantissa, one more than fp16 has. It keeps its own exponent, so an outlier
// neither overflows nor costs its neighbours a bit. Each rank's part is rounded to it, and so is their sum.
#pragma once
#include "distributed/exchange.cuh"

constexpr int FLOAT_BITS = 20, DROPPED_BITS = 32 - FLOAT_BITS;
constexpr int PAIRS = 3, PIECE_COLUMNS = 32 * 2 * PAIRS;  // a lane's and a warp's, as in exchange.py
using Pairs = float2[PAIRS];

DEV u64 narrowed(float value) {  // to nearest, ties to even
  const u32 bits = value == value ? __float_as_uint(value) : 0x7fc00000;  // the carry would turn some NaNs into zero
  return (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
}

DEV Cell narrowed(const Pairs& pairs) {
  Cell data = make_ulonglong2(0, 0);
  UNROLL for (int p = 0; p < PAIRS; p++)
    data.x |= narrowed(pairs[p].x) << FLOAT_BITS * p, data.y |= narrowed(pairs[p].y) << FLOAT_BITS * p;
  return data;
}

DEV float widened(u64 word, int p) { return __uint_as_float(u32(word >> FLOAT_BITS * p) << DROPPED_BITS); }
DEV float2 widened(Cell data, int p) { return make_float2(widened(data.x, p), widened(data.y, p)); }

DEV Cell sum_in_rank_order(const Group& group, Cell mine, u32 epoch) {
  Cell parts[SIZE];
  group.collect(parts, mine, epoch);
  Pairs sums;
  UNROLL for (int p = 0; p < PAIRS; p++) {
    sums[p] = widened(parts[0], p);
    UNROLL for (int r = 1; r < SIZE; r++) sums[p].x += widened(parts[r].x, p), sums[p].y += widened(parts[r].y, p);
  }
  return narrowed(sums);
}

// One-shot: every rank reads all parts.
DEV Cell sum_everywhere(const Group& group, Cell mine, u32 epoch) {
  group.offer(mine, epoch);
  return sum_in_rank_order(group, mine, epoch);
}

// Two-shot: only `owner` reads the parts, and offers their sum in the place of its own. The bits are the same.
DEV Cell sum_at(int owner, const Group& group, Cell mine, u32 epoch) {
  if (group.rank == owner) {
    const Cell sum = sum_in_rank_order(group, mine, epoch);
    group.offer(sum, epoch);
    return sum;
  }
  group.offer(mine, epoch);
  // One lane polls for its warp, or the polls would fill the link that this rank's owning warps read through.
  if (threadIdx.x % 32 == 0) group.await(group.offer_of(owner, epoch), epoch);
  __syncwarp();
  return group.await(group.offer_of(owner, epoch), epoch);
}

// A warp's columns of one row. Its place in the row, and so every bit of its sums, is the same in any batch.
struct Piece {
  int row, first_column, n_columns;

  // Calls body(p, column) for each of this lane's pairs that the row has.
  template <class Body> DEV void for_pairs(Body body) const {
    UNROLL for (int p = 0; p < PAIRS; p++)
      if (const int column = first_column + 64 * p + 2 * (threadIdx.x % 32); column < n_columns) body(p, column);
  }

  DEV void load(Pairs& pairs, const float* row_start) const {
    for_pairs([&](int p, int column) { pairs[p] = *reinterpret_cast<const float2*>(row_start + column); });
  }
};

#define ROWS_PARAMETERS GROUP_PARAMETERS, float *x, int n_rows, int n_columns, int two_shot
#define ROWS Rows{GROUP, x, n_rows, n_columns, two_shot}

// This rank's part of the sum: fp32 [n_rows, n_columns], with an even number of columns.
struct Rows {
  Group group;
  float* x;
  int n_rows, n_columns, two_shot;

  // Whole warps call `prepare(piece)` before they wait for the other ranks, and then `take(piece, sums)`.
  template <class Prepare, class Take> DEV void sum(Prepare prepare, Take take) const {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int row_pieces = (n_columns + PIECE_COLUMNS - 1) / PIECE_COLUMNS;
    u32 epoch = group.epochs->to_all[lane()];
    for (int i = lane() / 32; i < n_rows * row_pieces; i += LANES / 32) {
      const Piece piece = {i / row_pieces, i % row_pieces * PIECE_COLUMNS, n_columns};
      Pairs pairs = {};
      piece.load(pairs, x + piece.row * n_columns);
      prepare(piece);
      epoch++;
      const Cell mine = narrowed(pairs);
      const Cell total = two_shot ? sum_at(i % SIZE, group, mine, epoch) : sum_everywhere(group, mine, epoch);
      UNROLL for (int p = 0; p < PAIRS; p++) pairs[p] = widened(total, p);
      take(piece, pairs);
    }
    group.epochs->to_all[lane()] = epoch;
  }
};
