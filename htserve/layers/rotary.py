"""From projections to attention's inputs: norms and rotates queries and keys, and caches keys and values."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.attention import CpuRotary
from htserve.layers.cpu.known import knows
from htserve.layers.kv_cache import KvCache
from htserve.layers.norm import rms_norm

SOURCE = Path(__file__).with_suffix(".cu")
WARPS = 4


class Rotary:
    def __init__(
        self, ctx: RankContext, spec: specs.Attention, index: int, cache: KvCache, biases: Sequence[Tensor] = ()
    ) -> None:
        """The kernel can first add `biases` to q, k and v, which saves three launches."""
        self._ctx, self._cache, self._biases = ctx, cache, tuple(biases) or (None,) * 3
        self._rope, self._temperature, self._v_norm = spec.rope, spec.temperature, spec.v_norm
        self._frequencies = torch.tensor(self._rope.frequencies, device=ctx.requests.device)
        self._q_norm = ctx.optional_vector(f"blk.{index}.attn_q_norm.weight")
        self._k_norm = ctx.optional_vector(f"blk.{index}.attn_k_norm.weight")
        macros = {"PAIRS": len(self._frequencies), "INTERLEAVED": self._rope.interleaved, "V_NORM": spec.v_norm}
        self._kernels = ctx.tree_kernels(SOURCE, "rotary", BIASED=bool(biases), **macros, **cache.macros)
        self._on_cpu = ctx.cpu and knows(spec, spec.rope) and CpuRotary(ctx, spec, cache, [self._q_norm, self._k_norm])

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """q, k, v: fp32 [rows, heads, dim] with one row stride. A GPU returns fp16 queries in the cache's basis."""
        if not self._kernels:
            return (self._on_cpu or self._plain)(q, k, v, batch)
        queries = self._ctx.empty(*q.shape, dtype=torch.float16)
        n_heads, n_kv_heads = q.shape[1], k.shape[1]
        self._kernels[batch.is_tree](
            (batch.n_nodes, batch.n_seqs, -(-(n_heads + 2 * n_kv_heads) // WARPS)), 32 * WARPS, batch.seqs,
            batch.rope_positions, batch.pair_positions, q, k, v, *self._biases, k.stride(0), q.stride(1), n_heads,
            n_kv_heads, self._q_norm, self._k_norm, self._ctx.target.eps, self._frequencies, self._rope.magnitude,
            self._temperature.scale, self._temperature.length, *self._cache.arguments, self._cache.apart(batch),
            queries,
        )  # fmt: skip
        return queries

    def _plain(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        eps = self._ctx.target.eps
        q, k = (x if norm is None else rms_norm(x, norm, eps) for x, norm in ((q, self._q_norm), (k, self._k_norm)))
        v = torch.rms_norm(v, v.shape[2:], eps=eps) if self._v_norm else v
        q, k = rotate(torch.cat([q, k], 1), batch, self._rope).split([q.shape[1], k.shape[1]], 1)
        for part in self._cache.parts(batch) if k.shape[1] else ():
            for seq in part.live_seqs:
                self._cache.write(seq, torch.cat([k[seq.live_rows], v[seq.live_rows]], -1))
        steps = batch.rope_positions[:, None, None] // self._temperature.length
        return q * (1 + self._temperature.scale * steps.log1p()) if self._temperature.scale else q


def rotate(x: Tensor, batch: Batch, rope: specs.Rope) -> Tensor:
    """Turns the leading dims of x, [rows, heads, dim], in place."""
    turned = x[..., : 2 * len(rope.frequencies)]
    pairs = turned.unflatten(-1, (-1, 2)) if rope.interleaved else turned.unflatten(-1, (2, -1)).mT
    positions = batch.rope_positions if batch.pair_positions is None else batch.pair_positions
    pairs.copy_(torch.view_as_real(torch.complex(*pairs.unbind(-1)) * _turns(positions, rope)))
    return x


@functools.lru_cache(2)  # a pass's layers ask for the same; a tensor is hashed by its identity
def _turns(positions: Tensor, rope: specs.Rope) -> Tensor:
    angles = positions.view(len(positions), 1, -1) * torch.tensor(rope.frequencies)
    return torch.polar(torch.tensor(rope.magnitude), angles)
