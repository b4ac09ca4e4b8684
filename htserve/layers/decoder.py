"""Builds a model's blocks from their specs, and runs the residual stream through them."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from torch import Tensor

from htserve import specs
from htserve.distributed import Communicator
from htserve.layers.attention import Attention
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.ffn import FeedForward
from htserve.layers.gdn import GatedDeltaNet
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.moe.layer import MixtureOfExperts
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Residual
from htserve.layers.vocabulary import Embedding
from htserve.planning.plan import LayerShare


class Operator(Protocol):
    finishes_norms: bool  # only a `Linear` reads its input, so the norm may be fused into the product before

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        """What it adds to the residual stream."""


OPERATORS: dict[type, Callable[[RankContext, Any, LayerShare], Operator]] = {
    specs.Attention: Attention,
    specs.LatentAttention: LatentAttention,
    specs.GatedDeltaNet: GatedDeltaNet,
    specs.FeedForward: FeedForward,
    specs.Experts: MixtureOfExperts,
}


class Sublayer:
    def __init__(self, ctx: RankContext, spec: specs.Sublayer, share: LayerShare) -> None:
        self.norm = Norm(ctx, f"blk.{share.index}.{spec.norm}")
        self.operator = OPERATORS[type(spec.operator)](ctx, spec.operator, share)

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.operator(self.norm(x, batch, fuse=self.operator.finishes_norms), batch)


class Block:
    def __init__(self, ctx: RankContext, share: LayerShare) -> None:
        self.index, self.spec = share.index, ctx.plan.models.block(share.model, share.index)
        self.mixer, self.ffn = Sublayer(ctx, self.spec.mixer, share), Sublayer(ctx, self.spec.ffn, share)

    def __call__(self, x: Residual, batch: Batch) -> None:
        self.mixer(x, batch)
        self.ffn(x, batch)


class Decoder:
    """A rank's blocks of the target. Under pipeline parallelism, the stream passes through the stages of `pp`."""

    def __init__(self, ctx: RankContext, pp: Communicator) -> None:
        self._ctx, self._pp = ctx, pp
        self.blocks = [Block(ctx, share) for share in ctx.rank.layers_of("target")]
        self._token_embd = Embedding(ctx) if pp.rank == 0 else None
        self._output_norm = Norm(ctx, "output_norm") if pp.rank == pp.size - 1 else None

    def __call__(self, batch: Batch, taps: Collection[int] = ()) -> list[Tensor]:
        """The stream after each block in `taps`, then the normed hidden state. Earlier stages return nothing."""
        pp, states = self._pp, []
        if self._token_embd:
            x = Residual(self._token_embd(batch.tokens))
        else:
            x = Residual(self._ctx.empty(batch.n_rows, self._ctx.target.n_embd))
            pp.receive(x.values, pp.rank - 1)
        for block in self.blocks:
            block(x, batch)
            if block.index in taps:
                states.append(x.copy())
        if self._output_norm:
            return [*states, self._output_norm.floats(x)]
        pp.send(x.settle(), pp.rank + 1)
        return []
