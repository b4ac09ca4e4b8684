"""Gated DeltaNet's delta rule for prefill on a GPU, in the chunked form, which tensor cores can do.

Within a chunk of 16 tokens, the deltas are a triangular matrix times the errors that the old state makes. One kernel
works those matrices out for many chunks at once. A second takes each state through them, with five small products a
chunk. The state stays in fp32, and is rounded to fp16 only as a product's operand.
"""

from collections.abc import Sequence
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

    def __call__(
        self,
        heads: Sequence[Argument],
        batch: Batch,
        n_stored: Tensor | None,
        conv: Sequence[Argument],
        outputs: Tensor,
    ) -> None:
        """`heads` are HEAD_PARAMETERS, and `conv` the taps, a, dt and eps. It takes as many chunks at once as fit."""
        n_all = -(-(CHUNK_TOKENS - 1 + self._n_ring_rows + batch.width) // CHUNK_TOKENS)
        n_rounds = -(-n_all // max(1, GDN_SCRATCH_BYTES // (batch.n_seqs * sum(self._chunk_bytes))))
        n_chunks, device = -(-n_all // n_rounds), self._gpu.device
        scratch = [torch.empty(batch.n_seqs, n_chunks, n, dtype=torch.uint8, device=device) for n in self._chunk_bytes]
        for first in range(0, n_all, n_chunks):
            span = *heads, n_stored, first, n_chunks, *scratch
            grid = n_chunks, self._n_heads[0], batch.n_seqs
            self._prepare(grid, 32 * self._warps[0], *span, *conv, self._gpu.n_saturated)
            self._scan((self._n_bands, self._n_heads[1], batch.n_seqs), 32 * self._warps[1], *span, outputs)
