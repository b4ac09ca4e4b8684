"""Random matrices of any type, written to a GGUF file and loaded as a rank would load them."""

import gguf
import numpy as np
import torch

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.tiles import tiled_bytes
from htserve.layers.quantization.gguf import Weights, load_weights
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span


def random_blocks(type, shape, rng):
    """Random bytes, so that every bit of the format is used, less the blocks whose scales no model has."""
    kind, (_, size, n_bytes) = gguf.GGMLQuantizationType[type], BLOCKS[type]
    if size == 1:
        return gguf.quantize(rng.normal(0, 0.1, shape).astype(np.float32), kind).view(np.uint8)
    wanted, kept = np.prod(shape) // size, np.empty((0, n_bytes), np.uint8)
    while len(kept) < wanted:
        blocks = rng.integers(0, 256, (4096, n_bytes), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        kept = np.concatenate([kept, blocks[(largest > 0.05) & (largest < (50 if type == "NVFP4" else 2))]])
    return kept[:wanted].reshape(*shape[:-1], -1)


def write_tensors(path, tensors, seed=0, make_blocks=random_blocks):
    """`tensors` maps names to (type, shape). Returns the checkpoint, and the gguf package's values by name."""
    rng, writer, values = np.random.default_rng(seed), gguf.GGUFWriter(path, "test"), {}
    for name, (type, shape) in tensors.items():
        blocks, kind = make_blocks(type, shape, rng), gguf.GGMLQuantizationType[type]
        writer.add_tensor(name, blocks, raw_dtype=kind)
        values[name] = torch.from_numpy(gguf.dequantize(blocks, kind).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Checkpoint.from_files([path]), values


def part_bytes(gpu, type, n_rows, n_columns):
    return 4 * n_rows * n_columns if gpu is None else tiled_bytes(type, n_rows, n_columns)


def load(checkpoint, layout, gpu, workspace_bytes=1 << 22):
    device = gpu.device if gpu else "cpu"
    buffer = torch.zeros(layout.n_bytes, dtype=torch.uint8, device=device)
    load_weights(checkpoint, layout, buffer, gpu, lambda share: None)
    return Weights(layout, buffer, torch.full((workspace_bytes,), 255, dtype=torch.uint8, device=device), gpu)


def random_weights(folder, gpu, parts, n_columns, repacked=True, **options):
    """Weights with one matrix, "w", of these (type, n_rows) parts; and each part's values."""
    tensors = {str(i): (type, (max(1, n_rows), n_columns)) for i, (type, n_rows) in enumerate(parts)}
    checkpoint, values = write_tensors(folder / "matrix.gguf", tensors)
    placed, offset = [], 0
    for name, (type, n_rows) in zip(tensors, parts, strict=True):
        n_bytes = part_bytes(gpu, type, n_rows, n_columns)
        placed.append(Part(name, type, (Span(0, n_rows),), (Span(0, n_columns),), offset, n_bytes))
        offset += n_bytes + -n_bytes % 256
    weights = load(checkpoint, Layout({"w": tuple(placed)}, {}, offset, repacked), gpu, **options)
    return weights, [values[part.tensor][: part.n_rows] for part in placed]


def random_rows(gpu, n_tokens, n_columns):
    """Values that fp16 holds exactly."""
    rows = torch.randn(n_tokens, n_columns, generator=torch.Generator().manual_seed(n_tokens)).half().float()
    return rows.to(gpu.device) if gpu else rows
