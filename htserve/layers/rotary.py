"""From projections to attention's inputs: norms and rotates queries and keys, and caches keys and values."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.kv_cache import KvCache
from htserve.layers.norm import rms_norm
from htserve.planning.config import Rope

SOURCE = Path(__file__).with_suffix(".cu")
WARPS = 4


class Rotary:
    def __init__(self, ctx: RankContext, index: int, cache: KvCache) -> None:
        self._ctx, self._cache = ctx, cache
        self._rope = ctx.config.attention.rope
        self._frequencies = torch.tensor(self._rope.frequencies, device=ctx.requests.device)
        self._q_norm = ctx.optional_vector(f"blk.{index}.attn_q_norm.weight")
        self._k_norm = ctx.optional_vector(f"blk.{index}.attn_k_norm.weight")
        self._kernel = ctx.gpu and ctx.gpu.kernel(
            SOURCE, "rotary", PAIRS=len(self._frequencies), INTERLEAVED=int(self._rope.interleaved), **cache.macros
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """q, k, v: fp32 [rows, heads, dim] with one row stride. Returns the queries, in fp16 on a GPU."""
        if not self._kernel:
            return self._plain(q, k, v, batch)
        queries = self._ctx.empty(*q.shape, dtype=torch.float16)
        n_heads, n_kv_heads = q.shape[1], k.shape[1]
        self._kernel(
            (batch.width, batch.n_seqs, -(-(n_heads + 2 * n_kv_heads) // WARPS)), 32 * WARPS, batch.seqs, q, k, v,
            k.stride(0), q.stride(1), n_heads, n_kv_heads, self._q_norm, self._k_norm, self._ctx.config.eps,
            self._frequencies, self._rope.magnitude, *self._cache.arguments, queries,
        )  # fmt: skip
        return queries

    def _plain(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        if self._q_norm is not None and self._k_norm is not None:
            eps = self._ctx.config.eps
            q, k = rms_norm(q, self._q_norm, eps), rms_norm(k, self._k_norm, eps)
        q, k = rotate(torch.cat([q, k], 1), batch.host_seqs, self._rope).split([q.shape[1], k.shape[1]], 1)
        for seq in batch.live_seqs:
            self._cache.write(seq, torch.cat([k[seq.live_rows], v[seq.live_rows]], -1))
        return q


def rotate(x: Tensor, seqs: list[SeqSpan], rope: Rope) -> Tensor:
    """Turns the leading dims of x, [rows, heads, dim], in place."""
    turned = x[..., : 2 * len(rope.frequencies)]
    pairs = turned.unflatten(-1, (-1, 2)) if rope.interleaved else turned.unflatten(-1, (2, -1)).mT
    pairs.copy_(torch.view_as_real(torch.complex(*pairs.unbind(-1)) * _turns(tuple(seqs), rope)))
    return x


@functools.lru_cache(1)  # every layer of a pass asks for the same
def _turns(seqs: tuple[SeqSpan, ...], rope: Rope) -> Tensor:
    positions = torch.cat([torch.arange(seq.position, seq.position + seq.n_rows) for seq in seqs])
    return torch.polar(torch.tensor(rope.magnitude), positions[:, None, None] * torch.tensor(rope.frequencies))
