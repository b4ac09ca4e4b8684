"""The CPU's kernels for the parts of attention. Each class is called as the one of that name in layers/ is."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.cpu import Cpu
from htserve.cpu.kernel import Argument
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.kv_cache import KvCache
from htserve.specs.attention import Sight

ROTARY, ATTENTION = Path(__file__).with_name("rotary.cpp"), Path(__file__).with_suffix(".cpp")
DECODE_SPLITS = 8  # which keep many threads busy on few KV heads. Their number fixes the order of summation.
SHAPE = "ROW_VALUES", "KV_BITS", "HADAMARD", "RING", "PAGE_TOKENS", "SHARE_START"


class CacheArguments:
    """CACHE_PARAMETERS of kv_cache.h."""

    def __init__(self, ctx: RankContext, cache: KvCache) -> None:
        self._cache, self._page_tables = cache, ctx.requests.page_tables
        self._shape = torch.tensor([cache.macros[name] for name in SHAPE], dtype=torch.int32)

    def __call__(self, batch: Batch) -> Iterator[tuple[Batch, tuple[Argument, ...]]]:
        """For each of `KvCache.parts`."""
        for part in self._cache.parts(batch):
            yield part, (self._cache.rows, self._page_tables, self._shape, self._cache.fresh)


class CpuRotary:
    def __init__(self, ctx: RankContext, spec: specs.Attention, cache: KvCache, norms: list[Tensor | None]) -> None:
        rope, temperature = spec.rope, spec.temperature
        assert ctx.cpu
        self._kernel, self._cache = ctx.cpu.kernel(ROTARY, "rotary"), CacheArguments(ctx, cache)
        norms = [*norms, torch.ones(spec.head_dim) if spec.v_norm else None]
        self._constants: list[Argument] = [*norms, ctx.target.eps, torch.tensor(rope.frequencies), rope.magnitude]
        self._constants += rope.interleaved, temperature.scale, temperature.length

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        queries = torch.empty(q.shape)
        for part, cache in self._cache(batch):
            rows = part.seqs, part.width, batch.rope_positions, batch.pair_positions
            self._kernel(*rows, q, k, v, *self._constants, *cache, queries)
        return queries


class CpuLatentRotary:
    def __init__(self, ctx: RankContext, rope: specs.Rope, cache: KvCache, norm: Tensor) -> None:
        assert ctx.cpu
        self._kernel, self._cache = ctx.cpu.kernel(ROTARY, "latent_rotary"), CacheArguments(ctx, cache)
        self._constants = norm, ctx.target.eps, torch.tensor(rope.frequencies), rope.magnitude

    def __call__(self, q_latent: Tensor, q_rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        queries = torch.empty(*q_latent.shape[:2], kv.shape[1])
        for part, cache in self._cache(batch):
            rows = part.seqs, part.width, batch.rope_positions
            self._kernel(*rows, q_latent, q_rope, kv, *self._constants, *cache, queries)
        return queries


class CpuPagedAttention:
    def __init__(self, ctx: RankContext, cache: KvCache, value_dim: int, scale: float, sight: Sight) -> None:
        assert ctx.cpu
        self._kernel, self._cache = ctx.cpu.kernel(ATTENTION, "attend"), CacheArguments(ctx, cache)
        self._value_dim, self._scale, self._sight = value_dim, scale, sight

    def __call__(self, queries: Tensor, batch: Batch, horizons: Tensor | None) -> Tensor:
        partial = torch.empty(DECODE_SPLITS if batch.decoding else 1, *queries.shape[:2], self._value_dim + 4)
        for part, cache in self._cache(batch):
            self._kernel(part.seqs, part.width, queries, self._scale, *self._sight, horizons, *cache, partial)
        return partial


class CpuMerge:
    def __init__(self, cpu: Cpu, sinks: Tensor | None) -> None:
        self._kernel, self._sinks = cpu.kernel(ATTENTION, "merge"), sinks

    def __call__(self, partial: Tensor, gates: Tensor | None) -> Tensor:
        y = torch.empty(*partial.shape[1:3], partial.shape[3] - 4)
        self._kernel(partial, self._sinks, gates, y)
        return y.flatten(1)

    def to_one_split(self, partial: Tensor) -> Tensor:
        merged = torch.empty(partial.shape[1:])
        self._kernel(partial, None, None, merged)
        return merged
