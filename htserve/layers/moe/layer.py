"""The mixture-of-experts sublayer."""

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.experts import CpuExperts
from htserve.layers.moe.dispatch import dispatched
from htserve.layers.moe.experts import DirectExperts, Experts, GroupedExperts, PlainExperts
from htserve.layers.moe.router import Router
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, evaluate
from htserve.layers.row_parallel import RankSum
from htserve.planning.plan import LayerShare


class MixtureOfExperts:
    """Ranks hold whole routed experts and columns of the shared one, perhaps none. One sum joins them all."""

    def __init__(self, ctx: RankContext, spec: specs.Experts, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self._ctx, self._router = ctx, Router(ctx, share.index, spec)
        self._cache = ctx.offloader.expert_cache and ctx.offloader.expert_cache.layers.get(share.index)
        self._dispatches = ctx.ep.size > 1 and share.model == "target"
        self._shares_choices = ctx.tp.size > 1 or self._dispatches or bool(self._cache)
        self._sum = RankSum(ctx)
        self._decode: Experts
        self._prefill: Experts
        if not share.ffn and prefix + "ffn_down_shexp" not in ctx.weights:
            self._decode = self._prefill = lambda x, choices, addresses: ctx.zeros(x.n_tokens, x.n_columns)
        elif ctx.gpu:
            self._decode = DirectExperts(ctx.gpu, ctx.weights, prefix, share.ffn, spec)
            self._prefill = GroupedExperts(ctx.gpu, ctx.weights, prefix, share.ffn, spec)
        elif ctx.cpu:
            self._decode = self._prefill = CpuExperts(ctx.cpu, ctx.weights, prefix, share.ffn, spec)
        else:
            self._decode = self._prefill = PlainExperts(ctx.weights, prefix, share.ffn, spec)

    def __call__(self, x: Activations, batch: Batch, for_router: Activations | None = None) -> Delta:
        experts = self._decode if batch.decoding else self._prefill
        if isinstance(experts, DirectExperts) and x.n_tokens == 1 and not self._shares_choices:
            return experts(x, self._router.routing(for_router or x, batch))
        choices = self._router(for_router or x, batch)
        if self._dispatches:
            return dispatched(self._ctx, experts, x, choices, batch)
        own = experts(x, choices, self._cache(choices, batch) if self._cache else None)
        return own if self._ctx.tp.size == 1 else self._sum(evaluate(own), batch)
