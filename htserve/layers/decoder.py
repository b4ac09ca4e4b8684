"""Builds a model's blocks from their specs, and runs the residual stream through them."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from htserve import specs
from htserve.cuda.compiler import PACKAGE_ROOT
from htserve.distributed import Communicator
from htserve.layers.attention import Attention
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.ffn import FeedForward
from htserve.layers.gdn import GatedDeltaNet
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.moe.layer import MixtureOfExperts
from htserve.layers.norm import Norm, PostNorm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Residual
from htserve.layers.vocabulary import Embedding
from htserve.planning.plan import LayerShare, sublayer_position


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
        prefix = f"blk.{share.index}."
        self.norm = Norm(ctx, prefix + spec.norm)
        self.operator = OPERATORS[type(spec.operator)](ctx, spec.operator, share)
        scale = spec.stream_scale and prefix + spec.stream_scale
        self._post_norm = PostNorm(ctx, prefix + spec.post_norm, spec.post_eps, scale) if spec.post_norm else None

    def __call__(self, x: Residual, batch: Batch) -> None:
        delta = self.operator(self.norm(x, batch, fuse=self.operator.finishes_norms), batch)
        x += self._post_norm(delta) if self._post_norm else delta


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
        self._fence = ctx.gpu and ctx.gpu.kernel(PACKAGE_ROOT / "cuda/fence.cu", "fence")
        self._token_embd = Embedding(ctx) if pp.rank == 0 else None
        self._output_norm = Norm(ctx, "output_norm") if pp.rank == pp.size - 1 else None

    def __call__(self, batches: Sequence[Batch], taps: Collection[int] = ()) -> Iterator[list[Tensor]]:
        """Takes all `batches` through each sublayer before the next.

        Yields for each in turn the stream after the blocks in `taps`, then the normed hidden state. Earlier stages
        yield empty lists.
        """
        streams = deque(self._start(batch) for batch in batches)
        states: list[list[Tensor]] = [[] for _ in batches]
        with self._ctx.offloader.passing(batches) as enter:
            for block in self.blocks:
                for is_ffn, sublayer in enumerate((block.mixer, block.ffn)):
                    enter(sublayer_position(block.index, bool(is_ffn)))
                    self._run(sublayer, streams, batches)
                if block.index in taps:
                    for x, tapped in zip(streams, states, strict=True):
                        tapped.append(x.copy())
        for tapped in states:
            yield self._finish(streams.popleft(), tapped)

    def _run(self, sublayer: Sublayer, streams: Iterable[Residual], batches: Sequence[Batch]) -> None:
        for x, batch in zip(streams, batches, strict=True):
            if batch.resumes and self._fence:  # a mixer loads the earlier chunks' KV and states before it waits
                self._fence((1,), 32)
            sublayer(x, batch)
            if len(batches) > 1:
                x.shrink()

    def _start(self, batch: Batch) -> Residual:
        if self._token_embd:
            return Residual(self._token_embd(batch.tokens))
        return Residual(self._pp.receive(self._ctx.empty(batch.n_rows, self._ctx.target.n_embd), self._pp.rank - 1))

    def _finish(self, x: Residual, tapped: list[Tensor]) -> list[Tensor]:
        if self._output_norm:
            return [*tapped, self._output_norm.floats(x)]
        self._pp.send(x.settle(), self._pp.rank + 1)
        return []
