// Lets no kernel start early, so the kernels after it may read what any before it wrote without waiting themselves.
#include "cuda/prelude.cuh"

extern "C" __global__ void fence() { wait_for_previous_kernel(); }
