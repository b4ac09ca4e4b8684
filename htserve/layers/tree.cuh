// The nodes of a verify window: see tree.py. Macro: LEAVES, how many lie beside each draft. With none it is a chain.
//
// Nodes are counted level by level, and a level's leaves come before its draft. So the live ones come first, and a
// recurrence meets a leaf while its state is still that of the leaf's parent.
#pragma once
#include "layers/batch.cuh"

#ifndef LEAVES
#define LEAVES 0
#endif
#if LEAVES
#define IN_TREES(...) __VA_ARGS__
#else
#define IN_TREES(...)
#endif

DEV int n_nodes(int n_levels) { return n_levels + LEAVES * (n_levels - 1); }

DEV int level_of(int node) { return (node + LEAVES) / (LEAVES + 1); }

struct Node {
  int row, level;
  int sibling;  // which of its level's leaves it is
  bool is_leaf;

  DEV Node(const SeqSpan& seq, int seq_index, int node) {
    level = level_of(node), sibling = (node + LEAVES) % (LEAVES + 1), is_leaf = LEAVES && sibling < LEAVES;
    row = is_leaf ? (seq_index * (seq.n_rows - 1) + level - 1) * LEAVES + sibling : seq.first_row + level;
  }
};
