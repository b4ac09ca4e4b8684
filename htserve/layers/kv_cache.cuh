// Where a token's KV lies. See kv_cache.py.
// Macros: ROW_VALUES, QUANTIZED, PAGE_TOKENS, and [SHARE_START, SHARE_START + SHARE_TOKENS) of every page.
#pragma once
#include "layers/batch.cuh"

constexpr int KV_BLOCK = 32;
constexpr int ROW_BYTES = QUANTIZED ? (ROW_VALUES + 2 * ROW_VALUES / KV_BLOCK + 15) / 16 * 16 : 2 * ROW_VALUES;

// How many of a request's first n tokens this rank caches.
DEV int n_cached(int n) {
  return n / PAGE_TOKENS * SHARE_TOKENS + min(max(n % PAGE_TOKENS - SHARE_START, 0), SHARE_TOKENS);
}

DEV bool is_cached(int position) { return n_cached(position + 1) > n_cached(position); }

// The byte offset of a head's row for the `index`th token that this rank caches, which lies in `page`.
DEV i64 row_offset(i64 page_bytes, int page, int kv_head, int index) {
  return page * page_bytes + (kv_head * SHARE_TOKENS + index % SHARE_TOKENS) * ROW_BYTES;
}

// A warp writes values [column, column + 32) of a row, one from each lane.
DEV void store_block(u8* row, int column, float value) {
  const int lane = threadIdx.x % 32;
  if (!QUANTIZED) {
    reinterpret_cast<u16*>(row)[column + lane] = to_half(value);
    return;
  }
  const float scale = warp_max(fabsf(value)) / 127;
  reinterpret_cast<i8*>(row)[column + lane] = scale > 0 ? (i8)rintf(value / scale) : 0;
  if (lane == 0) reinterpret_cast<u16*>(row + ROW_VALUES)[column / KV_BLOCK] = to_half(scale);
}
