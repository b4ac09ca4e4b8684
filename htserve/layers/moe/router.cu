// Writes the choices of routing.cuh. A warp takes a row. Grid (rows / WARPS).
// Macros: those of routing.cuh; CHOICE_BYTES.
#include "layers/moe/routing.cuh"

static_assert(sizeof(Choice) == CHOICE_BYTES);  // as router.py allocates it

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(32 * WARPS) choose(ROUTING_PARAMETERS, int n_rows, Choice* choices) {
  const int lane = threadIdx.x % 32, row = blockIdx.x * WARPS + threadIdx.x / 32;
  let_next_kernel_start();
  ROUTING.prefetch();
  wait_for_previous_kernel();
  if (row >= n_rows) return;
  const Choice choice = ROUTING.choose(row);
  if (lane < CHOICES) choices[row * CHOICES + lane] = choice;
}
