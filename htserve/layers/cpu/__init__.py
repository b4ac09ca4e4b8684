"""The operators' kernels for a CPU. Weights stay quantized, and a token's bits depend on neither batch nor threads."""
