// What follows Gated DeltaNet's recurrence, because it concerns a whole head: the gated norm, and leaving the inputs in
// the ring. A thread takes four dims. Grid (nodes, sequences, value heads * DIM / 512). Macros: those of gdn.cuh.
#include "layers/gdn.cuh"
#include "layers/quantization/gguf/activations.cuh"

constexpr int THREADS = 128, LANES = DIM / 4;

DEV uint2 pack4(float4 x) { return make_uint2(pack(x.x, x.y), pack(x.z, x.w)); }

extern "C" __global__ void __launch_bounds__(THREADS)
finish(HEAD_PARAMETERS, int n_heads, const float* outputs, const float* z, const float* norm, float eps, u16* y,
       int y_columns, int y_tiled, u64* n_saturated IN_TREES(, Inputs* leaves)) {
  const int lane = threadIdx.x % LANES, index = (blockIdx.z * THREADS + threadIdx.x) / LANES;
  const auto four = [&](const float* values) { return reinterpret_cast<const float4*>(values)[lane]; };
  let_next_kernel_start();
  const SeqSpan seq = seqs[blockIdx.y];
  const Node node(seq, blockIdx.y, blockIdx.x);
  const int offset = node.level;
  const Head head = HEAD(min(index, n_heads - 1), seq);  // spare threads repeat the last head
  const float4 weight = four(norm);
  wait_for_previous_kernel();
  if (offset >= seq.n_rows) return;

  const int row = node.row;
  float4 result = {};
  if (offset < seq.n_live) {
    const i64 at = (i64)row * row_stride;
    const float4 x = four(outputs + ((i64)row * n_heads + head.index) * DIM), gate = four(z + at + head.index * DIM);
    if (offset >= seq.n_live - RING) {
      Inputs& kept = IN_TREES(node.is_leaf ? leaves[row * n_heads + head.index] :)
                     head.state->ring[(seq.position + offset) % RING];
      float4 inputs[3];
      UNROLL for (int kind = 0; kind < 3; kind++) inputs[kind] = four(qkv + at + head.first_channel(kind));
      kept.beta_alpha = pack(beta[at + head.index], alpha[at + head.index]);
      UNROLL for (int kind = 0; kind < 3; kind++) reinterpret_cast<uint2*>(kept.qkv[kind])[lane] = pack4(inputs[kind]);
    }
    const float scale = rsqrtf(lanes_sum<LANES>(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w) / DIM + eps);
    result = make_float4(scale * x.x * weight.x * silu(gate.x), scale * x.y * weight.y * silu(gate.y),
                         scale * x.z * weight.z * silu(gate.z), scale * x.w * weight.w * silu(gate.w));
  }
  *reinterpret_cast<uint2*>(y + activation_index(y_columns, y_tiled, row, head.index * DIM + 4 * lane)) = pack4(result);
  count_saturated(n_saturated, result.x, result.y, result.z, result.w);
}
