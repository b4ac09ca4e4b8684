"""Gated DeltaNet's delta rule for prefill on a GPU, in the chunked form, which tensor cores can do.

Within a chunk of 16 tokens, the deltas are a triangular matrix times the errors that the old state makes. One kernel
works those matrices out for many chunks at once. A second takes each state through them, with five small products a
chunk. The state stays in fp32, and is rounded to fp16 only as a product's operand.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.cuda import Gpu
from htserve.cuda.kernel import Argument
from htserve.layers.batch import Batch
from htserve.planning.figures import GDN_SCRATCH_BYTES
from htserve.specs.gdn import CHUNK_TOKENS

HERE = Path(__file__).parent
MAX_PREPARE_WARPS, MAX_SCAN_WARPS = 8, 4


class ChunkedDeltaRule:
    def __init__(self, gpu: Gpu, spec: specs.GatedDeltaNet, n_key_heads: int, macros: dict[str, int]) -> None:
        """`macros` are those of gdn.cuh."""
        per_key, rows_bytes = spec.n_value_heads // spec.n_key_heads, 2 * CHUNK_TOKENS * (spec.head_dim + 8)
        sizes = {"KEYS_BYTES": 2 * rows_bytes, "VALUES_BYTES": rows_bytes + 4 * CHUNK_TOKENS * (CHUNK_TOKENS + 2)}
        self._gpu, self._n_ring_rows, self._n_heads = gpu, macros["RING"], (n_key_heads, n_key_heads * per_key)
        self._chunk_bytes = [n * size for n, size in zip(self._n_heads, sizes.values(), strict=True)]
        self._warps = min(2 + per_key, MAX_PREPARE_WARPS), min(spec.head_dim // 16, MAX_SCAN_WARPS)
        self._n_bands = spec.head_dim // (16 * self._warps[1])
        own = {"TAPS": spec.n_taps, "PER_KEY": per_key, "WARPS": self._warps[0]}
        self._prepare = gpu.kernel(HERE / "gdn_prepare.cu", "prepare", **own, **sizes, **macros)
        self._scan = gpu.kernel(HERE / "gdn_scan.cu", "scan", WARPS=self._warps[1], **sizes, **macros)

    def __call__(self, batch: Batch, heads: Sequence[Argument], conv: Sequence[Argument], outputs: Tensor) -> None:
        """`heads` are the kernels' arguments from `qkv` to `n_stored`, and `conv` the taps, a, dt and eps."""
        most = max(1, GDN_SCRATCH_BYTES // sum(self._chunk_bytes))
        counts = [-(-(CHUNK_TOKENS - 1 + self._n_ring_rows + length) // CHUNK_TOKENS) for length in batch.lengths]
        for group in _groups(counts, most):
            seqs, n_all = batch.seqs[group], max(counts[group])
            n_chunks, n_seqs = -(-n_all // -(-n_all // most)), len(seqs)  # a long sequence goes in equal parts
            scratch = [outputs.new_empty(n_seqs, n_chunks, n, dtype=torch.uint8) for n in self._chunk_bytes]
            for first in range(0, n_all, n_chunks):
                span = seqs, *heads, first, n_chunks, *scratch
                grid = n_chunks, self._n_heads[0], n_seqs
                self._prepare(grid, 32 * self._warps[0], *span, *conv, self._gpu.n_saturated)
                self._scan((self._n_bands, self._n_heads[1], n_seqs), 32 * self._warps[1], *span, outputs)
            del scratch, span  # before the next group's is made


def _groups(counts: Sequence[int], most: int) -> Iterator[slice]:
    """Neighbouring sequences that share their launches, where each takes the room of the longest."""
    start = 0
    for index in range(1, len(counts)):
        if (index + 1 - start) * max(counts[start : index + 1]) > most:
            yield slice(start, start := index)
    yield slice(start, len(counts))
