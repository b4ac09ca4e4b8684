"""The mixture-of-experts sublayer."""

from collections.abc import Callable

from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.ffn import FeedForward
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.experts import DirectExperts, GroupedExperts, PlainExperts
from htserve.layers.router import Router
from htserve.planning.plan import LayerShare

Experts = Callable[[Activations, Tensor], Tensor]


class MixtureOfExperts:
    """Ranks hold whole routed experts and columns of the shared one, perhaps none. One sum joins them all."""

    def __init__(self, ctx: RankContext, share: LayerShare) -> None:
        config, prefix = ctx.config.moe, f"blk.{share.index}."
        assert config is not None
        self._ctx, self._router = ctx, Router(ctx, share.index, config)
        self._decode: Experts
        self._prefill: Experts
        if not share.experts and prefix + "ffn_down_shexp" not in ctx.weights:
            self._decode = self._prefill = lambda x, choices: ctx.zeros(x.n_tokens, x.n_columns)
        elif ctx.gpu:
            self._decode = DirectExperts(ctx.gpu, ctx.weights, prefix, share.experts, config.n_used)
            self._prefill = GroupedExperts(ctx.gpu, ctx.weights, prefix, share.experts, config.n_used)
        else:
            self._decode = self._prefill = PlainExperts(ctx.weights, prefix, share.experts)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        experts = self._decode if batch.decoding else self._prefill
        return self._ctx.tp.all_reduce(experts(x, self._router(x, batch)))


def dense_or_experts(ctx: RankContext, share: LayerShare) -> FeedForward | MixtureOfExperts:
    """A sparse model may have dense blocks too. Every rank holds the routers, so all agree on which those are."""
    routed = f"blk.{share.index}.ffn_gate_inp" in ctx.weights
    return MixtureOfExperts(ctx, share) if routed else FeedForward(ctx, share.index)
