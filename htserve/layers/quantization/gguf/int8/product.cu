// The product of the two int8 operands. A warp sums 64 rows by 64 tokens, and a block has ROW_WARPS by TOKEN_WARPS of
// them. They share a ring of STAGES stages, of two steps each. Integer sums are exact, so no blocking changes a bit.
//
// cuBLAS would return int32, which a second kernel must read again to scale and to gate.
#include "layers/glu.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int THREADS = 32 * ROW_WARPS * TOKEN_WARPS, STRIPS = 4 * ROW_WARPS, GROUPS = 8 * TOKEN_WARPS;

struct Stage {
  uint4 weights[STRIPS][2][32];
  uint2 tokens[GROUPS][2][32];
};

struct Step {
  uint4 weights[4];
  uint2 tokens[8];
};

// A thread's share of copying an operand's next stage: N strips or groups, which have BYTES in a stage.
template <int N, int BYTES> struct Copier {
  static constexpr int COPIES = N * BYTES / 16 / THREADS;
  const u8* next;
  u32 offsets[COPIES];

  // Those from `first` on. One beyond `count` repeats the last.
  DEV Copier(const u8* operand, int first, int count, int n_stages) : next(operand) {
    UNROLL for (int i = 0; i < COPIES; i++) {
      const int byte = 16 * (i * THREADS + threadIdx.x);
      offsets[i] = min(first + byte / BYTES, count - 1) * n_stages * BYTES + byte % BYTES;
    }
  }

  DEV void copy(void* shared, bool valid) {
    UNROLL for (int i = 0; i < COPIES; i++)
      copy_async16(static_cast<uint4*>(shared) + i * THREADS + threadIdx.x, next + offsets[i], valid);
    next += BYTES;
  }
};

// A lane has rows g and g + 8 of a token. This trades one with its neighbour, for rows paired_row() and the next.
DEV float2 pair_rows(float low, float high) {
  const bool odd = threadIdx.x & 4;
  const float other = shfl_xor(odd ? low : high, 4);
  return odd ? make_float2(other, high) : make_float2(low, other);
}

DEV int paired_row() { return threadIdx.x % 32 / 8 * 2 + (threadIdx.x & 4) * 2; }

// `y` is fp32 [n_tokens, y_stride]. If `gated`, strips alternate between the gate and the part that it gates, and `y`
// is fp16: their GLU, divided by GLU_HEADROOM. Grid (blocks of tokens in a band, blocks of strips, bands of tokens).
extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS)
    multiply_int8(const u8* weights, const float* row_scales, int n_strips, const u8* tokens, const float* token_scales,
                  int n_tokens, int n_columns, void* y, int y_stride, int gated, u64* n_saturated) {
  Stage* ring = dynamic_shared<Stage>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, n_stages = n_columns / 64;
  const int own_strip = warp % ROW_WARPS * 4, own_group = warp / ROW_WARPS * 8, n_groups = (n_tokens + 7) / 8;
  const int first_strip = blockIdx.y * STRIPS, first_group = (blockIdx.z * gridDim.x + blockIdx.x) * GROUPS;
  Copier<STRIPS, 1024> weight_copier(weights, first_strip, n_strips, n_stages);
  Copier<GROUPS, 512> token_copier(tokens, first_group, n_groups, n_stages);
  wait_for_previous_kernel();
  let_next_kernel_start();  // as after cuBLAS, the next kernel finds all before this one ended
  if (first_group >= n_groups) return;

  int sums[4][8][4] = {};
  const auto fill = [&](Stage& stage, bool valid) {
    weight_copier.copy(stage.weights, valid);
    token_copier.copy(stage.tokens, valid);
    commit_copies();
  };
  const auto load = [&](Step& step, const Stage& stage, int s) {
    UNROLL for (int r = 0; r < 4; r++) step.weights[r] = stage.weights[own_strip + r][s][lane];
    UNROLL for (int m = 0; m < 8; m++) step.tokens[m] = stage.tokens[own_group + m][s][lane];
  };
  const auto multiply = [&](const Step& step) {
    UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int m = 0; m < 8; m++) mma_int8(sums[r][m], step.weights[r], step.tokens[m]);
  };

  // Each step is loaded while the one before it is multiplied.
  Step even, odd;
  UNROLL for (int i = 0; i < STAGES; i++) fill(ring[i], i < n_stages);
  wait_copies<STAGES - 1>();
  __syncthreads();
  load(even, ring[0], 0);
  NO_UNROLL for (int i = 0, slot = 0; i < n_stages; i++) {
    const int next_slot = slot == STAGES - 1 ? 0 : slot + 1;
    load(odd, ring[slot], 1);
    multiply(even);
    wait_copies<STAGES - 2>();
    __syncthreads();  // the next stage has arrived, and this one is in registers
    load(even, ring[next_slot], 0);
    fill(ring[slot], i + STAGES < n_stages);
    multiply(odd);
    slot = next_slot;
  }
  wait_copies<0>();

  const int strip = first_strip + own_strip;
  float row_scale[4][2];
  UNROLL for (int i = 0; i < 8; i++)
    row_scale[i / 2][i % 2] = row_scales[16 * min(strip + i / 2, n_strips - 1) + i % 2 * 8 + lane / 4];
  float token_scale[16];
  const auto token_of = [&](int i) { return 8 * (first_group + own_group + i / 2) + lane % 4 * 2 + i % 2; };
  UNROLL for (int i = 0; i < 16; i++) token_scale[i] = token_scales[min(token_of(i), n_tokens - 1)];
  const auto value = [&](int r, int h, int i) {
    return __fmul_rn(sums[r][i / 2][2 * h + i % 2] * row_scale[r][h], token_scale[i]);
  };

  if (gated) {
    UNROLL for (int i = 0; i < 16; i++)
      UNROLL for (int r = 0; r < 4; r += 2) {
        const auto unit = [&](int h) { return GLU(value(r, h, i), value(r + 1, h, i)) / GLU_HEADROOM; };
        const float2 v = pair_rows(unit(0), unit(1));
        if (token_of(i) >= n_tokens || strip + r >= n_strips) continue;
        u16* to = static_cast<u16*>(y) + (i64)token_of(i) * y_stride + 8 * (strip + r) + paired_row();
        *reinterpret_cast<u32*>(to) = pack(v.x, v.y);
        count_saturated(n_saturated, v.x, v.y);
      }
  } else {
    UNROLL for (int i = 0; i < 16; i++)
      UNROLL for (int r = 0; r < 4; r++) {
        const float2 v = pair_rows(value(r, 0, i), value(r, 1, i));
        float* to = static_cast<float*>(y) + (i64)token_of(i) * y_stride + 16 * (strip + r) + paired_row();
        if (token_of(i) < n_tokens && strip + r < n_strips) *reinterpret_cast<float2*>(to) = v;
      }
  }
}
