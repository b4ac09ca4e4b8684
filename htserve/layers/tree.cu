// See tree.py. Macros: HOME_BYTES, and that of tree.cuh.
#include "layers/tree.cuh"

// Grid (sequences), a lane a node. As `window`, which it follows, it lets no other kernel start early.
extern "C" __global__ void branch(const SeqSpan* chains, const int* drafts, SeqSpan* seqs, int* tokens,
                                  int* rope_positions, SeqSpan* nodes, int* paths) {
  wait_for_previous_kernel();
  SeqSpan seq = chains[blockIdx.x];
  const int depth = seq.n_rows - 1;
  seq.first_row += gridDim.x * depth * LEAVES;
  drafts += blockIdx.x * MAX_DRAFTS;
  if (threadIdx.x == 0) seqs[blockIdx.x] = seq;
  if (const Node node(seq, blockIdx.x, threadIdx.x); node.level <= depth) {
    const bool live = node.level < seq.n_live;
    nodes[node.row] = {node.row, 1, live, seq.position + node.level, seq.req_index, seq.slot};
    int* path = paths + node.row * MAX_DRAFTS;
    for (int i = 0; i < MAX_DRAFTS; i++) path[i] = drafts[i];
    if (node.is_leaf) {
      const int token = live ? drafts[depth + (node.level - 1) * LEAVES + node.sibling] : 0;
      path[node.level - 1] = tokens[node.row] = token;
      rope_positions[node.row] = rope_positions[seq.first_row + node.level];
    }
  }
  __threadfence();
}

struct Home {  // as in leaf_rows.py
  const uint4* leaves;
  u8* rows;
  i64 page_bytes, head_bytes, n_heads, row_bytes, in_slot, page_tokens, first_held, n_held;
};
static_assert(sizeof(Home) == HOME_BYTES);

// The leaf that the model picked where it first differs from the drafts, or else the root. A lane takes a node.
DEV Node accepted_leaf(const SeqSpan& seq, const int* tokens, const int* picks) {
  const Node node(seq, blockIdx.y, threadIdx.x % 32);
  const bool is_guess = node.level > 0 && node.level < seq.n_live;
  const bool is_right = is_guess && tokens[node.row] == picks[seq.first_row + node.level - 1];
  const u32 wrong_drafts = __ballot_sync(~0u, is_guess && !node.is_leaf && !is_right);
  const bool is_beside = wrong_drafts && node.level == level_of(__ffs(wrong_drafts) - 1);
  return Node(seq, blockIdx.y, max(__ffs(__ballot_sync(~0u, is_beside && is_right)) - 1, 0));
}

// Grid (homes + 1, sequences). The last block writes the chain, and each of the others moves one layer's row.
extern "C" __global__ void graft(const SeqSpan* seqs, const int* tokens, const int* picks, const Home* homes,
                                 const int* page_tables, int table_stride, SeqSpan* chains, int* chain_tokens,
                                 int* sources) {
  wait_for_previous_kernel();
  SeqSpan seq = seqs[blockIdx.y];
  const Node leaf = accepted_leaf(seq, tokens, picks);
  if (blockIdx.x == gridDim.x - 1) {
    const int level = threadIdx.x, row = leaf.is_leaf && level == leaf.level ? leaf.row : seq.first_row + level;
    seq.first_row = blockIdx.y * seq.n_rows;
    if (level == 0) chains[blockIdx.y] = seq;
    if (level >= seq.n_rows) return;
    sources[seq.first_row + level] = row;
    chain_tokens[seq.first_row + level] = leaf.is_leaf && level > leaf.level ? -1 : tokens[row];
    return;
  }
  const Home home = homes[blockIdx.x];
  const int position = seq.position + leaf.level, place = position % home.page_tokens - home.first_held;
  if (!leaf.is_leaf || place < 0 || place >= home.n_held) return;
  const int page = home.in_slot ? seq.slot : page_tables[seq.req_index * table_stride + position / home.page_tokens];
  u8* first_head = home.rows + page * home.page_bytes + place * home.row_bytes;
  const int n_pieces = home.row_bytes / sizeof(uint4);
  const uint4* pieces = home.leaves + leaf.row * home.n_heads * n_pieces;
  for (int i = threadIdx.x; i < home.n_heads * n_pieces; i += blockDim.x)
    reinterpret_cast<uint4*>(first_head + i / n_pieces * home.head_bytes)[i % n_pieces] = pieces[i];
}
