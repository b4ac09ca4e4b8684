"""Builds a model's blocks from their specs, and runs the residual stream through them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from htserve import specs
from htserve.cuda.compiler import PACKAGE_ROOT
from htserve.distributed import Communicator
from htserve.layers.attention import Attention
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.encoder import BertInput, EncoderAttention, LayerNorm, Mlp
from htserve.layers.ffn import FeedForward
from htserve.layers.gdn import GatedDeltaNet
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.layer_inputs import LayerEmbedding, LayerInput
from htserve.layers.moe.layer import MixtureOfExperts
from htserve.layers.norm import Norm, PostNorm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Normed, Residual
from htserve.layers.vocabulary import Embedding
from htserve.planning.offload import sublayer_position
from htserve.planning.plan import LayerShare
from htserve.specs import encoder


class Operator(Protocol):
    def __call__(self, x: Activations, batch: Batch) -> Delta:
        """What it adds to the residual stream. The norm that made `x` may be unfinished: see `Activations`."""


OPERATORS: dict[type, Callable[[RankContext, Any, LayerShare], Operator]] = {
    specs.Attention: Attention,
    specs.LatentAttention: LatentAttention,
    specs.GatedDeltaNet: GatedDeltaNet,
    specs.FeedForward: FeedForward,
    specs.Experts: MixtureOfExperts,
    encoder.EncoderAttention: EncoderAttention,
    encoder.Mlp: Mlp,
}


class Sublayer:
    def __init__(self, ctx: RankContext, spec: specs.Sublayer, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self.norm = Norm(ctx, prefix + spec.norm)
        self.operator = OPERATORS[type(spec.operator)](ctx, spec.operator, share)
        scale = spec.stream_scale and prefix + spec.stream_scale
        self._post_norm = PostNorm(ctx, prefix + spec.post_norm, spec.post_eps, scale) if spec.post_norm else None

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.post_norm(self.result(x, batch))

    def post_norm(self, result: Delta) -> Delta | Normed:
        return self._post_norm(result) if self._post_norm else result

    def result(self, x: Residual, batch: Batch) -> Delta:
        return self.operator(self.norm(x, batch), batch)


class Branches(Sublayer):
    """See `specs.Branches`."""

    operator: MixtureOfExperts

    def __init__(self, ctx: RankContext, spec: specs.Branches, share: LayerShare) -> None:
        super().__init__(ctx, spec, share)
        prefix = f"blk.{share.index}."
        self._ctx, self._dense = ctx, Sublayer(ctx, spec.dense, share)
        self._router_norm = Norm(ctx, prefix + "router_norm")
        self._experts_post_norm = PostNorm(ctx, prefix + spec.experts_post_norm)

    def result(self, x: Residual, batch: Batch) -> Delta:
        total = Residual(self._ctx.zeros(*x.values.shape))
        total += self._dense.post_norm(self._dense.result(x, batch))
        total += self._experts_post_norm(self.operator(self.norm(x, batch), batch, self._router_norm(x, batch)))
        return total.settle()


class BertSublayer(Sublayer):
    """Its norm follows the addition."""

    def __init__(self, ctx: RankContext, spec: specs.Sublayer, share: LayerShare) -> None:
        self._gpu, self._layer_norm = ctx.gpu, LayerNorm(ctx, f"blk.{share.index}.{spec.norm}", ctx.target.eps)
        self.operator = OPERATORS[type(spec.operator)](ctx, spec.operator, share)

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.operator(Activations.of(self._gpu, x.settle(), batch.tiled), batch)
        x.values = self._layer_norm(x.settle())


def _sublayer(ctx: RankContext, spec: specs.Sublayer, share: LayerShare) -> Sublayer:
    if isinstance(spec, specs.Branches):
        return Branches(ctx, spec, share)
    return (BertSublayer if spec.norms_sum else Sublayer)(ctx, spec, share)


class Block:
    def __init__(self, ctx: RankContext, share: LayerShare) -> None:
        self.index, self.spec = share.index, ctx.plan.models.block(share.model, share.index)
        self.mixer, self.ffn = _sublayer(ctx, self.spec.mixer, share), _sublayer(ctx, self.spec.ffn, share)
        self._layer_input = self.spec.layer_input and LayerInput(ctx, self.spec.layer_input, share.index)

    def __call__(self, x: Residual, batch: Batch) -> None:
        self.mixer(x, batch)
        self.after_mixer(x, batch)

    def tapped_mixer(self, x: Residual, batch: Batch) -> None:
        """The mixer's norm has made the last addition, and its own still waits. So the stream is the block's input."""
        self.mixer(x, batch)
        x.tapped[self.index] = x.values.clone()

    def after_mixer(self, x: Residual, batch: Batch) -> None:
        self.ffn(x, batch)
        if self._layer_input:
            self._layer_input(x, batch)
        if batch.images and (plane := 1 + self.index) < batch.images.values.shape[1]:  # Qwen3-VL's deepstack
            x.settle()[batch.images.rows] += batch.images.values[:, plane]


class Decoder:
    """A rank's blocks of the target. Under pipeline parallelism, the stream passes through the stages of `pp`."""

    def __init__(self, ctx: RankContext, pp: Communicator) -> None:
        self._ctx, self._pp = ctx, pp
        self.blocks = [Block(ctx, share) for share in ctx.rank.layers_of("target")]
        self._fence = ctx.gpu and ctx.gpu.kernel(PACKAGE_ROOT / "cuda/fence.cu", "fence")
        self._token_embd = Embedding(ctx) if pp.rank == 0 else None
        self._layer_embd = LayerEmbedding(ctx) if pp.rank == 0 and ctx.target.n_layer_inputs else None
        bert_input, self._is_last = ctx.target.bert_input, pp.rank == pp.size - 1
        self._bert_input = BertInput(ctx, bert_input) if bert_input and pp.rank == 0 else None
        self._output_norm = Norm(ctx, "output_norm") if self._is_last and not bert_input else None

    def __call__(self, batches: Sequence[Batch], taps: Sequence[int] = ()) -> Iterator[list[Tensor]]:
        """Takes all `batches` through each sublayer before the next.

        Yields for each in turn the input of each block in `taps`, then the normed hidden state. Earlier stages
        yield empty lists.
        """
        streams = deque(self._start(batch, taps) for batch in batches)
        with self._ctx.offloader.passing(batches) as enter:
            for block in self.blocks:
                enter(sublayer_position(block.index, is_ffn=False))
                self._run(block.tapped_mixer if block.index in taps else block.mixer, streams, batches)
                enter(sublayer_position(block.index, is_ffn=True))
                self._run(block.after_mixer, streams, batches)
        while streams:
            yield self._finish(streams.popleft(), taps)

    def _run(
        self, sublayer: Callable[[Residual, Batch], None], streams: Iterable[Residual], batches: Sequence[Batch]
    ) -> None:
        for x, batch in zip(streams, batches, strict=True):
            if batch.resumes and self._fence:  # a mixer loads the earlier chunks' KV and states before it waits
                self._fence((1,), 32)
            sublayer(x, batch)
            if len(batches) > 1:
                x.shrink()

    def _start(self, batch: Batch, taps: Sequence[int]) -> Residual:
        if self._token_embd:
            embedded = self._token_embd(batch.tokens)
            if batch.images:
                embedded[batch.images.rows] = batch.images.values[:, 0]
            embedded = self._bert_input(embedded, batch) if self._bert_input else embedded
            return Residual(embedded, self._layer_embd(embedded, batch) if self._layer_embd else None)
        widths = filter(None, (self._ctx.target.n_embd, self._ctx.target.n_layer_inputs))
        x = Residual(*(self._receive(batch, width) for width in widths))
        earlier = sorted({tap for tap in taps if tap < self.blocks[0].index})
        x.tapped = {tap: self._receive(batch, self._ctx.target.n_embd) for tap in earlier}
        return x

    def _receive(self, batch: Batch, width: int) -> Tensor:
        return self._pp.receive(self._ctx.empty(batch.n_rows, width), self._pp.rank - 1)

    def _finish(self, x: Residual, taps: Sequence[int]) -> list[Tensor]:
        if self._is_last:
            hidden = self._output_norm.floats(x) if self._output_norm else x.settle()
            return [*(x.tapped.get(tap, x.values) for tap in taps), hidden]
        for rows in x.settle(), x.layer_inputs, *x.tapped.values():
            if rows is not None:
                self._pp.send(rows, self._pp.rank + 1)
        return []
