"""The operators that models are made of. Each has a CUDA kernel beside a plain twin, which runs on the CPU."""
