"""Times the CPU's products for the planner, in a process of its own. Its arguments are the threads, and the types."""

import json
import sys
import time

import torch
from torch import Tensor

from htserve.checkpoint.panels import panel_bytes
from htserve.checkpoint.tiles import TILE_ROWS
from htserve.cpu import Cpu, this_cpu
from htserve.cuda.memory import Region
from htserve.layers.quantization.gguf.panels.matrices import SOURCE, Matrices, Panels
from htserve.planning.processor import Pace

N_BYTES = 384 << 20  # several times a desktop's largest cache
N_COLUMNS, N_TOKENS, N_REPEATS = 4096, 8, 3


def measure(cpu: Cpu, type: str, weights: Tensor) -> Pace:
    n_rows = len(weights) // panel_bytes(type, TILE_ROWS, N_COLUMNS) * TILE_ROWS
    matrices, product = Matrices(cpu, [Panels(weights[None], type, n_rows)], N_COLUMNS), cpu.kernel(SOURCE, "product")

    def byte_seconds(n_tokens: int) -> float:
        x, y, seconds = torch.randn(n_tokens, N_COLUMNS), torch.zeros(n_tokens, n_rows), []
        for _ in range(N_REPEATS):
            start = time.perf_counter()
            product(matrices.table, x, matrices.scratch(n_tokens), y)
            seconds.append(time.perf_counter() - start)
        return min(seconds) / len(weights)

    first_row = byte_seconds(1)
    return Pace(first_row, max(0.0, byte_seconds(N_TOKENS) - first_row) / (N_TOKENS - 1))


def main(n_threads: str, *types: str) -> None:
    weights = Region(N_BYTES, torch.device("cpu")).tensor
    # In every type, these bytes make ordinary numbers. Subnormal ones would be slower than a model's.
    weights.view(-1, 1 << 20)[:] = torch.randint(0x38, 0x40, (1 << 20,), dtype=torch.uint8)
    print(json.dumps([measure(this_cpu(int(n_threads)), type, weights) for type in types]))


if __name__ == "__main__":
    main(*sys.argv[1:])
