// What gdn_prepare.cu leaves for gdn_scan.cu: see gdn_chunked.py. Macros: KEYS_BYTES, VALUES_BYTES, and gdn.cuh's.
#pragma once
#include "layers/gdn.cuh"

constexpr int CHUNK = 16;       // tokens
constexpr int PITCH = DIM + 8;  // the padding spares ldmatrix bank conflicts

struct alignas(16) Keys {  // of a key head; both are normed
  u16 q[CHUNK][PITCH], k[CHUNK][PITCH];
};

struct alignas(16) Values {  // of a value head
  u16 v[CHUNK][PITCH];
  u16 solve[CHUNK][CHUNK];  // turns what the old state gets wrong about each token into its delta
  u16 mix[CHUNK][CHUNK];    // what each token's output takes of each delta
  float before[CHUNK];      // the decay from the chunk's start through each token
  float after[CHUNK];       // and from there to its end
};
static_assert(sizeof(Keys) == KEYS_BYTES && sizeof(Values) == VALUES_BYTES);  // as gdn_chunked.py allocates them

#define SPAN_PARAMETERS const int *n_stored, int first_chunk, int n_chunks, Keys *keys, Values *values

// The tokens that a pass takes into a sequence's state: first the accepted drafts in its ring, and then its rows.
struct Span {
  int first, end;

  DEV Span(const SeqSpan& seq, const int* n_stored, i64 slot_stride)
      : first(n_stored ? n_stored[seq.slot * slot_stride] : seq.position),
        end(seq.n_live ? seq.position + seq.n_live : 0) {}

  // Chunks lie at multiples of CHUNK, so a state that is saved at one changes no later bit.
  DEV int start_of(int chunk) const { return (first / CHUNK + chunk) * CHUNK; }
  DEV bool has(int position) const { return position >= first && position < end; }
};

// A [16, 16] piece of a row-major matrix as the B operands of two mma(): rows 0 to 7, and then 8 to 15.
DEV void load_operands(u32 (&b)[4], const u16* first, int pitch) {
  const int lane = threadIdx.x % 32;
  ldmatrix4(b, first + (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 8);
}

// c += a b^T for [16, 16] matrices, where c[n] has columns 8 n to 8 n + 7.
DEV void multiply_add(float (&c)[2][4], const u32 (&a)[4], const u16* b, int pitch) {
  u32 operands[4];
  load_operands(operands, b, pitch);
  UNROLL for (int n = 0; n < 2; n++) mma(c[n], a[0], a[1], a[2], a[3], operands[2 * n], operands[2 * n + 1]);
}
