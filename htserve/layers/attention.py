"""The grouped-query attention mixer."""

from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.kv_cache import KvCache, KvPages
from htserve.layers.kv_ring import KvRing
from htserve.layers.paged_attention import Merge, PagedAttention
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta
from htserve.layers.rotary import Rotary
from htserve.layers.row_parallel import RowParallelLinear
from htserve.planning.plan import LayerShare


class Attention:
    """A rank projects its own heads, and normally caches them too.

    Under context parallelism it caches some tokens of every head instead. Then the ranks pool their projections, attend
    to their own tokens, and merge the results. A ring does not grow with the context, and so stays with its heads.
    """

    def __init__(self, ctx: RankContext, spec: specs.Attention, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self._ctx, self._spec, self._heads, self._kv_heads = ctx, spec, spec.heads(share.mixer), share.mixer
        keeper = next((it for it in ctx.rank.layers_of(share.model) if it.index == spec.kv_from), share)
        in_ring = bool(keeper.cache.ring_tokens)
        self._context_parallel = ctx.plan.context_parallel and not in_ring
        self._qkv = ctx.weights.linear(prefix + "attn_qkv") if share.mixer else None
        self._biases = {name: ctx.optional_vector(f"{prefix}{name}.bias") for name in spec.projections}
        self._output = RowParallelLinear(ctx, prefix + "attn_output")
        n_kv_heads = spec.n_kv_heads if self._context_parallel else len(share.mixer)
        self._merge = Merge(ctx, spec.head_dim, ctx.optional_vector(prefix + "attn_sinks.weight"))
        self._cache: KvCache | None = None
        if n_kv_heads and (in_ring or ctx.rank.page_share):
            self._cache = cache = KvRing(ctx, keeper) if in_ring else KvPages(ctx, keeper, n_kv_heads)
            self._rotary = Rotary(ctx, spec, share.index, cache, self._hand_over_biases())
            n_heads = spec.n_heads if self._context_parallel else len(self._heads)
            self._attend = PagedAttention(ctx, cache, n_heads, spec.head_dim, spec.head_dim, spec.scale, spec.sight)

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        q, k, v, gates = self._project(x, batch)
        if self._cache:
            with self._cache.appending(batch):
                partial = self._attend(self._rotary(q, k, v, batch), batch)
        else:
            partial = self._ctx.empty(1, *q.shape[:2], self._spec.head_dim + 4).fill_(-float("inf"))
        if self._context_parallel:
            heads = self._heads
            partial = self._ctx.tp.all_gather(self._merge.to_one_split(partial))[:, :, heads.start : heads.stop]
        return self._output(self._merge(partial, gates, batch) if self._qkv else None, batch)

    def remember(self, x: Activations, batch: Batch) -> None:
        """Only caches the rows' keys and values."""
        q, k, v, _ = self._project(x, batch)
        if self._cache:
            with self._cache.appending(batch):
                self._rotary(q[:, :0], k, v, batch)

    def _hand_over_biases(self) -> list[Tensor]:
        """RoPE's kernel adds them if it reads q, k and v just as they were projected."""
        biases = [bias for name in ("attn_q", "attn_k", "attn_v") if (bias := self._biases.get(name)) is not None]
        if not self._ctx.gpu or self._context_parallel or self._spec.gated or len(biases) < 3:
            return []
        self._biases |= dict.fromkeys(("attn_q", "attn_k", "attn_v"))
        return biases

    def _project(self, x: Activations, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys and values of the heads that this rank caches, and its own heads' gates: [rows, heads, dim]."""
        parts = self._qkv(x) if self._qkv else [self._ctx.empty(batch.n_rows, 0)] * len(self._biases)
        dim, heads = self._spec.head_dim, {}
        for part, (name, bias) in zip(parts, self._biases.items(), strict=True):
            if bias is not None:
                part += bias
            heads[name] = part.unflatten(1, (part.shape[1] // dim, dim))
        q = heads["attn_q"]
        k = heads.get("attn_k", q[:, :0])
        v = heads.get("attn_v", k)
        q, gates = (q[:, 0::2], q[:, 1::2]) if self._spec.gated else (q, heads.get("attn_gate"))
        if self._context_parallel:
            q, k, v = self._pool(q, k, v)
        return q, k, v, gates

    def _pool(self, *own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every rank's heads. Each is zero on all ranks but one, so their sum is exact."""
        spec = self._spec
        sizes = [spec.n_heads, *[spec.n_kv_heads if spec.kv_from is None else 0] * 2]
        pooled = self._ctx.zeros(own[0].shape[0], sum(sizes), spec.head_dim)
        q, k, v = pooled.split(sizes, 1)
        for whole, part, span in zip((q, k, v), own, (self._heads, self._kv_heads, self._kv_heads), strict=True):
            whole[:, span.start : span.stop] = part
        self._ctx.tp.all_reduce(pooled)
        return q, k, v
