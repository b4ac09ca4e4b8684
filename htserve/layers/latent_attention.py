"""Multi-head latent attention (MLA), DeepSeek's mixer, which caches one compressed row a token for all heads.

A head's keys and values are linear in that row's latent, so they are never formed (weight absorption): the query is
multiplied by the key matrix instead, and the attended latent by the value matrix.
"""

from collections.abc import Callable

from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.kv_cache import KvPages
from htserve.layers.latent_rotary import LatentRotary
from htserve.layers.norm import Norm
from htserve.layers.paged_attention import Merge, PagedAttention
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.heads import HeadLinear
from htserve.layers.quantization.gguf.panels.heads import PanelHeadLinear
from htserve.layers.quantization.gguf.stack import Stack
from htserve.layers.residual import Delta, Residual
from htserve.layers.row_parallel import RowParallelLinear
from htserve.planning.plan import LayerShare
from htserve.specs.attention import Sight


class LatentAttention:
    """A rank with heads computes the whole row, and normally caches it. Context parallelism is as in `Attention`."""

    def __init__(self, ctx: RankContext, spec: specs.LatentAttention, share: LayerShare) -> None:
        self._n_heads = spec.n_heads
        self._ctx, self._heads, self._context_parallel = ctx, share.mixer, ctx.plan.context_parallel
        self._sizes = [spec.kv_rank, spec.rope_dim]
        self._own = Projections(ctx, spec, share) if share.mixer else None
        self._output = RowParallelLinear(ctx, f"blk.{share.index}.attn_output")
        self._caches = bool((self._context_parallel or share.mixer) and ctx.rank.page_share)
        self._merge = Merge(ctx, spec.kv_rank)
        if self._caches:
            cache = KvPages(ctx, share, 1)
            self._rotary = LatentRotary(ctx, spec.rope, share.index, cache)
            n_heads = spec.n_heads if self._context_parallel else len(self._heads)
            self._attend = PagedAttention(ctx, cache, n_heads, cache.n_values, spec.kv_rank, spec.scale, Sight())

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        rank, latents = self._sizes[0], self._attended(x, batch)
        if not self._own:
            return self._output(None, batch)
        values = self._own.values(latents[..., :rank]).flatten(1)
        return self._output(Activations.of(self._ctx.gpu, values, batch.tiled), batch)

    def remember(self, x: Activations, batch: Batch) -> None:
        """Only caches the rows."""
        inputs = self._project(x, batch, with_queries=False)
        if self._caches:
            self._rotary(*inputs, batch)

    def _attended(self, x: Activations, batch: Batch) -> Tensor:
        """One split of a partial, for this rank's heads."""
        ctx, inputs = self._ctx, self._project(x, batch, with_queries=True)
        if self._caches:
            merged = self._merge.to_one_split(self._attend(self._rotary(*inputs, batch), batch))
        else:
            merged = ctx.empty(*inputs[0].shape[:2], self._sizes[0] + 4).fill_(-float("inf"))
        if not self._context_parallel:
            return merged
        return self._merge.to_one_split(ctx.tp.all_gather(merged)[:, :, self._heads.start : self._heads.stop])

    def _project(self, x: Activations, batch: Batch, with_queries: bool) -> tuple[Tensor, Tensor, Tensor]:
        """`LatentRotary`'s inputs. To pool them each value is zero on all ranks but one, so that their sum is exact."""
        own = self._own and self._own(x, batch, with_queries)
        if own and not self._context_parallel:
            return own
        n_heads = self._n_heads if with_queries and self._context_parallel else 0
        pooled = self._ctx.zeros(batch.n_rows, n_heads + 1, sum(self._sizes))
        (q_latent, q_rope), kv = pooled[:, :-1].split(self._sizes, 2), pooled[:, -1]
        if own:
            heads = slice(self._heads.start, self._heads.stop)
            q_latent[:, heads], q_rope[:, heads] = own[:2]
            if heads.start == 0:
                kv.copy_(own[2])
        if self._context_parallel:
            self._ctx.tp.all_reduce(pooled)
        return q_latent, q_rope, kv


class Projections:
    """The matrices of a rank's heads. Older files join each head's key and value rows in `attn_kv_b`."""

    def __init__(self, ctx: RankContext, spec: specs.LatentAttention, share: LayerShare) -> None:
        prefix, weights, n_heads = f"blk.{share.index}.", ctx.weights, len(share.mixer)
        self._ctx, self._spec = ctx, spec
        self._input = weights.linear(prefix + "attn_a")
        if spec.q_rank:
            self._q_norm, self._q_b = Norm(ctx, prefix + "attn_q_a_norm"), weights.linear(prefix + "attn_q_b")
        if joined := prefix + "attn_kv_b" in weights:
            (both,) = Stack.parts(weights, prefix + "attn_kv_b", n_heads)
            keys, values = both.split(spec.nope_dim, spec.value_dim)
        else:
            (keys,), (values,) = (Stack.parts(weights, f"{prefix}attn_{part}_b", n_heads) for part in "kv")
        self._absorb, self.values = _by_head(ctx, keys, transposed=joined), _by_head(ctx, values)

    def __call__(self, x: Activations, batch: Batch, with_queries: bool) -> tuple[Tensor, Tensor, Tensor]:
        spec, (q, kv) = self._spec, self._input(x)
        if not with_queries:
            no_heads = kv[:, None][:, :0]
            return no_heads[..., : spec.kv_rank], no_heads[..., spec.kv_rank :], kv
        if spec.q_rank:
            (q,) = self._q_b(self._q_norm(Residual(q), batch))
        sizes = [spec.nope_dim, spec.rope_dim]
        q_nope, q_rope = q.unflatten(1, (-1, sum(sizes))).split(sizes, 2)
        return self._absorb(q_nope), q_rope, kv


def _by_head(ctx: RankContext, stack: Stack, transposed: bool = False) -> Callable[[Tensor], Tensor]:
    return PanelHeadLinear(ctx.cpu, stack, transposed) if ctx.cpu else HeadLinear(ctx.gpu, stack, transposed)
