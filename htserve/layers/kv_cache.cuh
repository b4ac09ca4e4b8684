// Where a token's KV lies. See kv_cache.py.
// Macros: ROW_VALUES, KV_BITS, HADAMARD, PAGE_TOKENS, and [SHARE_START, SHARE_START + SHARE_TOKENS) of every page.
// With RING, the pages are the slots, and a request has just the one: see kv_ring.py.
#pragma once
#include "layers/batch.cuh"
#include "layers/kv_quants.cuh"

constexpr bool QUANTIZED = KV_BITS < 16;
constexpr int SCALES_AT = ROW_VALUES * KV_BITS / 8;
constexpr int ROW_BYTES = (SCALES_AT + QUANTIZED * 2 * ROW_VALUES / KV_BLOCK + 15) / 16 * 16;

// How many of a request's first n tokens this rank caches.
DEV int n_cached(int n) {
  return n / PAGE_TOKENS * SHARE_TOKENS + min(max(n % PAGE_TOKENS - SHARE_START, 0), SHARE_TOKENS);
}

DEV bool is_cached(int position) { return n_cached(position + 1) > n_cached(position); }

// The byte offset of a head's row for the `index`th token that this rank caches, which lies in `page`.
DEV i64 row_offset(i64 page_bytes, int page, int kv_head, int index) {
  return page * page_bytes + (kv_head * SHARE_TOKENS + index % SHARE_TOKENS) * ROW_BYTES;
}

// The same among the rows that a pass holds apart: a chunk's from a ring, or a tree's leaves.
DEV i64 fresh_offset(i64 row, int n_kv_heads, int kv_head) { return (row * n_kv_heads + kv_head) * ROW_BYTES; }

// A block, a value in each lane, in the basis that the cache keeps. Queries take it too, which keeps their scores.
DEV float in_cache_basis(float value) { return HADAMARD ? hadamard(value) : value; }

// A warp writes values [column, column + 32) of a row, one from each lane.
template <int BITS = KV_BITS> DEV void store_block(u8* row, int column, float value) {
  const int lane = threadIdx.x % 32;
  value = in_cache_basis(value);
  if constexpr (BITS == 16) {
    reinterpret_cast<u16*>(row)[column + lane] = to_half(value);
  } else {
    const float scale = Quantizer<BITS>::pack(row, column, value);
    if (lane == 0) reinterpret_cast<u16*>(row + SCALES_AT)[column / KV_BLOCK] = to_half(scale);
  }
}

// Values [column, column + 8) of a row, in fp16.
template <int BITS = KV_BITS> DEV uint4 load_eight(const u8* row, int column) {
  if constexpr (BITS == 16) {
    return *reinterpret_cast<const uint4*>(row + 2 * column);
  } else {
    const uint2 quants = Quantizer<BITS>::unpack(row, column);
    const u32 scale = both(reinterpret_cast<const u16*>(row + SCALES_AT)[column / KV_BLOCK], 0);
    // A byte in the mantissa of 1024.0 counts ones, so subtracting 1024 + ZERO leaves the signed value.
    const auto widen = [&](u32 four, u32 selector) {
      return hmul(hsub(prmt(four, 0x64006400, selector), (0x6400 + Quantizer<BITS>::ZERO) * 0x10001), scale);
    };
    return make_uint4(
        widen(quants.x, 0x5150), widen(quants.x, 0x5352), widen(quants.y, 0x5150), widen(quants.y, 0x5352));
  }
}
