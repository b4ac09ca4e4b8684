#!/usr/bin/env python3
"""Time the matmul kernels on the 27B's shapes, as shares of the card's measured read bandwidth.

    bench_kernels.py [TYPE ...] [--sgl]

The first table has each type's gate and up projections at 1, 4 and 32 tokens, and the second has every Q4_K matrix of a
layer at more sizes. Each product follows a small kernel that writes its input, whose time is counted in.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import torch

from htserve.checkpoint.blocks import BLOCKS, NEWER_BLOCKS
from htserve.checkpoint.tiles import row_tiles, tiled_bytes
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf import Activations, Weights, load_weights
from htserve.layers.quantization.gguf.calibration import GraphStopwatch
from htserve.layers.quantization.gguf.floats import to_floats
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.launches import BUCKETS, candidates, count_slices, count_turns
from htserve.planning.figures import MAX_WORKSPACE_BYTES
from htserve.planning.plan import Layout, Part
from htserve.planning.sgl import UNREADABLE
from htserve.specs.span import Span

SHAPES = {  # each part's rows, and the columns
    "ffn_gate_up": ((17408, 17408), 5120),
    "ffn_down": ((5120,), 17408),
    "ssm_in": ((10240, 6144, 48, 48), 5120),
    "ssm_out": ((5120,), 6144),
}
TYPES = BLOCKS | {type: block for type, block in NEWER_BLOCKS.items() if block.size > 1}  # FP8 needs a scale
N_CALLS = 8
ROTATION_BYTES = 300 << 20  # several times any L2


def random_rows(type: str, n_columns: int) -> np.ndarray:
    """16 rows of random blocks whose weights are finite and not tiny."""
    rng, (_, size, n_bytes) = np.random.default_rng(0), TYPES[type]
    if size == 1:
        weights = rng.normal(0, 0.02, (16, n_columns)).astype(np.float32)
        return gguf.quantize(weights, gguf.GGMLQuantizationType[type]).view(np.uint8)
    blocks = rng.integers(0, 256, (4096, n_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(to_floats(blocks, type)).max(1)
    return rng.choice(blocks[(largest > 0.01) & (largest < 4)], 16 * n_columns // size).reshape(16, -1)


def sample(gpu: Gpu, type: str, n_columns: int, repacked: bool) -> torch.Tensor:
    """Those rows as the loader leaves them."""
    part = Part("w", type, (Span(0, 16),), (Span(0, n_columns),), 0, tiled_bytes(type, 16, n_columns))
    buffer = torch.empty(part.n_bytes, dtype=torch.uint8, device=gpu.device)
    checkpoint = SimpleNamespace(data=lambda name: random_rows(type, n_columns))
    load_weights(checkpoint, Layout({"w": (part,)}, {}, part.n_bytes, repacked), buffer, gpu, lambda share: None)
    return buffer


class Matrix:
    """Enough copies of one matrix that none is read from the cache."""

    def __init__(self, gpu: Gpu, type: str, name: str, repacked: bool = True) -> None:
        heights, n_columns = SHAPES[name]
        self.gpu, self.gated, self.n_bytes = gpu, name == "ffn_gate_up", tiled_bytes(type, sum(heights), n_columns)
        matrices, offset = {}, 0
        for copy in range(min(N_CALLS, ROTATION_BYTES // self.n_bytes + 2)):
            parts = []
            for n_rows in heights:
                n_bytes = tiled_bytes(type, n_rows, n_columns)
                parts.append(Part(name, type, (Span(0, n_rows),), (Span(0, n_columns),), offset, n_bytes))
                offset += n_bytes
            matrices[f"blk.{copy}.{name}"] = tuple(parts)
        rows = sample(gpu, type, n_columns, repacked)
        workspace = torch.empty(MAX_WORKSPACE_BYTES, dtype=torch.uint8, device=gpu.device)
        self.weights = Weights(Layout(matrices, {}, offset, repacked), rows.repeat(offset // len(rows)), workspace, gpu)
        self.linears = [self.weights.linear(name) for name in matrices]
        self.weights.calibrate()
        self.stopwatch = GraphStopwatch()

    def seconds(self, n_tokens: int, tiled: bool = True) -> float:
        rows = torch.randn(n_tokens, self.linears[0].n_columns, device=self.gpu.device) / 64

        def work() -> None:
            for linear in (self.linears * N_CALLS)[:N_CALLS]:
                (linear.gated if self.gated else linear)(Activations.of(self.gpu, rows, tiled))

        return self.stopwatch(work) / N_CALLS

    def cells(self, batches: tuple[int, ...], ceiling: float) -> list[str]:
        times = map(self.seconds, batches)
        return [f"{1e6 * seconds:.1f} us, {self.n_bytes / seconds / ceiling:.0%}" for seconds in times]


def read_ceiling(gpu: Gpu) -> float:
    """Bytes a second of a kernel that only reads."""
    words = torch.randint(1, 1 << 30, (1 << 28,), dtype=torch.int32, device=gpu.device)
    read = gpu.kernel(Path(__file__).with_suffix(".cu"), "read_only")
    return words.nbytes / GraphStopwatch()(lambda: read((len(words) // 4096,), 256, words))


def start_compiling(gpu: Gpu, types: list[str]) -> None:
    heights, n_columns = SHAPES["ffn_gate_up"]
    n_slices = count_slices(sum(heights), n_columns, gated=True)
    turns = count_turns(row_tiles(sum(heights)), n_slices, True, gpu.n_sms)
    for type, bucket in itertools.product(types, BUCKETS):
        for launch in candidates(bucket, True, n_slices, turns, gpu.target):
            launch.kernel(gpu, type_macros([type]) | {"GLU": "swiglu"}, n_slices)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_tables(gpu: Gpu, types: list[str], with_sgl: bool) -> None:
    start_compiling(gpu, types)
    ceiling = read_ceiling(gpu)
    print(f"{torch.cuda.get_device_name()}: read ceiling {ceiling / 1e9:,.0f} GB/s")

    batches = 1, 4, 32
    print_header("Tokens", *batches, *(f"sgl, {n}" for n in batches if with_sgl))
    for type in types:
        cells = Matrix(gpu, type, "ffn_gate_up").cells(batches, ceiling)
        if with_sgl and type not in UNREADABLE and TYPES[type].size > 1:
            cells += Matrix(gpu, type, "ffn_gate_up", repacked=False).cells(batches, ceiling)
        print_row(type, *cells)

    batches, layer = (1, 4, 8, 16, 32, 64, 128), {name: Matrix(gpu, "Q4_K", name) for name in SHAPES}
    print_header("Tokens", *batches)
    for name, matrix in layer.items():
        print_row(name, *matrix.cells(batches, ceiling))

    batches = 64, 128, 256, 512, 2048
    n_weights = sum(sum(heights) * n_columns for heights, n_columns in SHAPES.values())
    print_header("The layer's TFLOP/s, by tokens", *batches)
    for path, tiled in ("tiled", True), ("cuBLAS, or int8 where chosen", False):
        times = [sum(matrix.seconds(n, tiled) for matrix in layer.values()) for n in batches]
        rates = (2 * n * n_weights / seconds for n, seconds in zip(batches, times, strict=True))
        print_row(path, *(f"{rate / 1e12:.0f}" for rate in rates))
    print(f"\n{layer['ffn_gate_up'].weights.prefill}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=list(TYPES))
    parser.add_argument("--sgl", action="store_true", help="time sgl-kernel too")
    args = parser.parse_args()
    if unknown := set(args.types) - set(TYPES):
        parser.error(f"{unknown.pop()} is not one of {', '.join(TYPES)}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # or a server would adopt what is calibrated here, outside any model
        print_tables(gpu := Gpu(), args.types, args.sgl)
        gpu.finish()  # no compiler may still write there


if __name__ == "__main__":
    main()
