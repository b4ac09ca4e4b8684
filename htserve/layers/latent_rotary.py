"""From latent attention's projections to its inputs: rotates queries and the key, norms the latent, and caches."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.attention import CpuLatentRotary
from htserve.layers.cpu.known import knows
from htserve.layers.kv_cache import KvCache
from htserve.layers.norm import rms_norm
from htserve.layers.rotary import rotate
from htserve.specs import Rope

SOURCE = Path(__file__).with_suffix(".cu")
WARPS = 4


class LatentRotary:
    """In a query and in a cached row the rotated part comes first, so that the row ends with its value."""

    def __init__(self, ctx: RankContext, rope: Rope, index: int, cache: KvCache) -> None:
        assert rope.interleaved
        self._ctx, self._cache, self._rope = ctx, cache, rope
        self._frequencies = torch.tensor(rope.frequencies, device=ctx.requests.device)
        self._norm = ctx.weights.vector(f"blk.{index}.attn_kv_a_norm.weight")
        self._on_cpu = ctx.cpu and knows(rope) and CpuLatentRotary(ctx, rope, cache, self._norm)
        self._kernels = ctx.tree_kernels(SOURCE, "latent_rotary", ROPE_DIM=2 * len(self._frequencies), **cache.macros)

    def __call__(self, q_latent: Tensor, q_rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """fp32 [rows, heads, kv_rank], [rows, heads, rope_dim] and [rows, both]. Returns queries as `Rotary`'s."""
        if not self._kernels:
            return (self._on_cpu or self._plain)(q_latent, q_rope, kv, batch)
        n_heads = q_latent.shape[1]
        queries = self._ctx.empty(batch.n_rows, n_heads, self._cache.n_values, dtype=torch.float16)
        self._kernels[batch.is_tree](
            (batch.n_nodes, batch.n_seqs, n_heads // WARPS + 1), 32 * WARPS, batch.seqs, batch.rope_positions, q_latent,
            *q_latent.stride()[:2], q_rope, *q_rope.stride()[:2], n_heads, kv, kv.stride(0), self._norm,
            self._ctx.target.eps, self._frequencies, self._rope.magnitude, *self._cache.arguments, queries,
            *[self._cache.leaves] * batch.is_tree,
        )  # fmt: skip
        return queries

    def _plain(self, q_latent: Tensor, q_rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        latent, key = kv[:, None].split([q_latent.shape[2], q_rope.shape[2]], 2)
        rotated = rotate(torch.cat([q_rope, key], 1), batch, self._rope)
        rows = torch.cat([rotated, torch.cat([q_latent, rms_norm(latent, self._norm, self._ctx.target.eps)], 1)], 2)
        for part in self._cache.parts(batch):
            for seq in part.live_seqs:
                self._cache.write(seq, rows[seq.live_rows, -1:])
        return rows[:, :-1]
