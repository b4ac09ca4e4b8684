"""Attention over the paged cache, by flash-decoding: partial results over splits of the KV, then their merge.

A *partial* is fp32 [splits, rows, heads, value_dim + 4]: the softmax-weighted values, then log2 of the sum of the
weights. That is -inf, and the values are undefined, where a split holds nothing that the row may see.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from htserve.cuda import Long
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.attention import CpuMerge, CpuPagedAttention
from htserve.layers.kv_cache import KvCache
from htserve.layers.quantization.gguf import Activations
from htserve.planning.figures import MAX_ATTENTION_SPLITS
from htserve.specs.attention import Sight

SOURCE = Path(__file__).with_suffix(".cu")
MERGE_SOURCE = Path(__file__).with_name("attention_merge.cu")
# The tokens that a block takes at once, and the fewest stages of them: the first pair that shared memory holds.
STAGINGS = ((32, 2), (16, 2), (16, 1))
MAX_STAGES = 3
WARPS = 8  # each takes 16 pairs of row and query head; those that a short window leaves idle still fetch tiles
SPLITS_PER_JOB = 4  # a block takes one more sequence for this many splits, about as many as a short context fills
WARP_DIM = 256  # the longest key that a warp holds alone; two warps share a longer one
# How many splits the merge loads at once. All of them take so many registers that an SM holds only this many threads.
SHALLOW_MERGE, DEEP_MERGE, DEEP_MERGE_THREADS = 8, MAX_ATTENTION_SPLITS, 640


class PagedAttention:
    def __init__(
        self, ctx: RankContext, cache: KvCache, n_heads: int, key_dim: int, value_dim: int, scale: float, sight: Sight
    ) -> None:
        """A cached row starts with the key and ends with the value."""
        self._ctx, self._cache, self._sight = ctx, cache, sight
        self._key_dim, self._value_dim = key_dim, value_dim
        self._scale = scale * math.log2(math.e)  # weights are powers of two
        vision = ctx.plan.models.vision
        self._looks_ahead = bool(vision and vision.is_bidirectional_in(sight.window))
        self._halved = key_dim > WARP_DIM
        self._on_cpu = ctx.cpu and CpuPagedAttention(ctx, cache, value_dim, self._scale, sight)
        if ctx.gpu:
            tile, n_stages, self._shared_bytes = self._staging(ctx.gpu.target.shared_bytes)
            macros = {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "TILE": tile, "STAGES": n_stages, **cache.macros}
            macros |= {"WINDOW": sight.window, "CAUSAL": sight.causal, "FIRST": sight.first}
            macros |= {"HORIZONS": self._looks_ahead, "PER_ROW": n_heads // cache.n_kv_heads}
            macros |= {"WARPS": WARPS, "HALVED": self._halved}
            self._one_job = ctx.tree_kernels(SOURCE, "attend", MANY_JOBS=False, **macros)
            self._many_jobs = ctx.gpu.kernel(SOURCE, "attend", MANY_JOBS=True, **macros)

    def _staging(self, shared_limit: int) -> tuple[int, int, int]:
        """A tile's tokens, the stages of its pipeline, and their dynamic shared memory."""
        for tile, least_stages in STAGINGS:
            tile_bytes = tile * (2 * self._cache.n_values + 16)
            widened = self._cache.format.quantized  # from its stage into one more tile, of fp16
            stage_bytes, fixed_bytes = (tile * self._cache.row_bytes, tile_bytes) if widened else (tile_bytes, 0)
            scores_bytes = self._halved * WARPS * 16 * tile * 4
            n_stages = min(MAX_STAGES, (shared_limit - scores_bytes - fixed_bytes) // stage_bytes)
            if n_stages >= least_stages:
                return tile, n_stages, fixed_bytes + n_stages * stage_bytes
        raise AssertionError("the specs allow no longer row than fits")

    def __call__(self, queries: Tensor, batch: Batch) -> Tensor:
        """queries: [rows, heads, key_dim]. Returns a partial."""
        gpu, n_kv_heads = self._ctx.gpu, self._cache.n_kv_heads
        horizons = batch.images.horizons if batch.images and self._looks_ahead else None
        if not gpu:
            return (self._on_cpu or self._plain)(queries, batch, horizons)
        n_rows, n_heads, _ = queries.shape
        n_groups = -(-batch.n_nodes * n_heads // (n_kv_heads * (8 if self._halved else 16) * WARPS))
        # Splits fill the card. They fix the order of summation, so in decoding they may not depend on the batch.
        n_blocks = n_kv_heads if batch.decoding else n_kv_heads * n_groups * batch.n_seqs
        n_splits = max(1, min(MAX_ATTENTION_SPLITS, gpu.n_sms // n_blocks))
        partial = self._ctx.empty(n_splits, n_rows, n_heads, self._value_dim + 4)
        # A block takes several sequences only if the blocks then still fill the card. That changes no bit.
        n_resident = gpu.target.shared_bytes // self._shared_bytes
        most_jobs = n_splits // SPLITS_PER_JOB if batch.decoding and not batch.is_tree else 1
        n_jobs = max(1, min(most_jobs, batch.n_seqs // n_resident))
        kernel = self._many_jobs if n_jobs > 1 else self._one_job[batch.is_tree]
        n_shares = -(-batch.n_seqs // n_jobs)
        spacing = n_splits // -(-batch.n_seqs // n_shares)
        kernel(
            (n_groups * n_splits, n_kv_heads, n_shares), 32 * WARPS, batch.seqs, batch.n_seqs, horizons, queries,
            self._scale, *self._cache.arguments, self._cache.apart(batch), n_splits, spacing, partial,
            Long(partial.stride(0)), shared_bytes=self._shared_bytes,
        )  # fmt: skip
        return partial

    def _plain(self, queries: Tensor, batch: Batch, horizons: Tensor | None) -> Tensor:
        partial = torch.full((1, *queries.shape[:2], self._value_dim + 4), -torch.inf)
        for seq in (seq for part in self._cache.parts(batch) for seq in part.live_seqs):
            positions, rows = self._cache.read(seq)
            if not len(positions):
                continue
            q = queries[seq.live_rows].transpose(0, 1).reshape(self._cache.n_kv_heads, -1, self._key_dim)
            scores = torch.bmm(q * self._scale, rows[..., : self._key_dim].mT).view(-1, seq.n_live, len(positions))
            distances = torch.arange(seq.position, seq.position + seq.n_live)[:, None] - positions
            window, causal, first = self._sight
            is_later = distances < 0 if horizons is None else horizons[seq.live_rows, None] < positions
            unseen = is_later & causal | (distances >= (window or math.inf)) | (positions < first)
            scores.masked_fill_(unseen, -torch.inf)
            peak = scores.amax(-1, keepdim=True).nan_to_num_(neginf=0)
            total = scores.sub_(peak).exp2_().sum(-1, keepdim=True)
            values = torch.bmm(scores.view(*q.shape[:2], -1), rows[..., -self._value_dim :]).view(*total.shape[:2], -1)
            result = torch.cat([values / total, peak + total.log2()], -1)
            partial[0, seq.live_rows, :, : self._value_dim + 1] = result.transpose(0, 1)
        return partial


class Merge:
    """Joins the splits of a partial, in their order."""

    def __init__(self, ctx: RankContext, value_dim: int, sinks: Tensor | None = None) -> None:
        """A head's sink is one more score in its softmax, for a value of zero."""
        self._ctx, self._value_dim, self._sinks = ctx, value_dim, sinks
        self._threads = -(-value_dim // 64) * 32
        macros = {"VALUE_DIM": value_dim, "THREADS": self._threads, "SINKS": sinks is not None}
        self._kernels = ctx.gpu and {
            depth: ctx.gpu.kernel(MERGE_SOURCE, "merge", DEPTH=depth, **macros)
            for depth in (1, SHALLOW_MERGE, DEEP_MERGE)
        }
        self._on_cpu = ctx.cpu and CpuMerge(ctx.cpu, sinks)

    def __call__(self, partial: Tensor, gates: Tensor | None, batch: Batch) -> Activations:
        """The heads' results side by side, times sigmoid(gates), which are fp32 [rows, heads, value_dim]."""
        if self._on_cpu:
            return Activations.of(None, self._on_cpu(partial, gates), batch.tiled)
        if not self._kernels:
            merged = self.to_one_split(partial)
            values = merged[..., : self._value_dim]
            if self._sinks is not None:
                values = values * (merged[..., self._value_dim] * math.log(2) - self._sinks).sigmoid()[..., None]
            return Activations.of(None, (values if gates is None else values * gates.sigmoid()).flatten(1), batch.tiled)
        y = self._ctx.activations(batch, partial.shape[2] * self._value_dim)
        gate_strides = (0, 0) if gates is None else gates.stride()[:2]
        positions = batch.rope_positions if batch.decoding else None
        self._launch(partial, positions, None, self._sinks, gates, *gate_strides, *y.arguments)
        return y

    def to_one_split(self, partial: Tensor) -> Tensor:
        if self._on_cpu:
            return self._on_cpu.to_one_split(partial)
        if self._kernels:
            merged = self._ctx.empty(*partial.shape[1:])
            self._launch(partial, None, merged, None, None, 0, 0, None, 0, 0)
            return merged
        totals = partial[..., self._value_dim, None]
        seen = partial.where(totals != -torch.inf, 0)
        if len(partial) == 1:
            return torch.cat([seen[0, ..., : self._value_dim], partial[0, ..., self._value_dim :]], -1)
        merged = (seen * (totals * math.log(2)).softmax(0).nan_to_num()).sum(0)
        merged[..., self._value_dim :] = (totals * math.log(2)).logsumexp(0) / math.log(2)
        return merged

    def _launch(self, partial: Tensor, *arguments: Tensor | int | None) -> None:
        assert self._kernels and self._ctx.gpu
        n_splits, n_rows, n_heads, _ = partial.shape
        in_one_wave = n_rows * n_heads * self._threads <= DEEP_MERGE_THREADS * self._ctx.gpu.n_sms
        depth = 1 if n_splits == 1 else DEEP_MERGE if in_one_wave and n_splits > SHALLOW_MERGE else SHALLOW_MERGE
        strides = Long(partial.stride(0)), partial.stride(1)
        self._kernels[depth]((n_rows, n_heads), self._threads, partial, *strides, n_splits, *arguments)
