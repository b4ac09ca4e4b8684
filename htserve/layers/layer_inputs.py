"""Per-layer embeddings. All blocks' inputs are made as a pass begins, and travel with its residual stream."""

import torch
from torch import Tensor

from htserve import specs
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.glu import gated_unit
from htserve.layers.glu import GLUS
from htserve.layers.norm import PostNorm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from htserve.layers.vocabulary import Table


class LayerEmbedding:
    def __init__(self, ctx: RankContext) -> None:
        self._ctx, self._table = ctx, Table(ctx, "per_layer_token_embd", ctx.target.n_layer_inputs)
        self._projection = ctx.weights.linear("per_layer_model_proj")
        self._norm = ctx.weights.vector("per_layer_proj_norm.weight")

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        """fp32 [rows, layers * width]: the normed projection of the embedding plus the table's row, over sqrt(2)."""
        target, width = self._ctx.target, len(self._norm)
        x = Activations.of(self._ctx.gpu, embedded, batch.tiled)
        inputs = self._projection.product(x).unflatten(1, (-1, width))
        # The projection is to be divided by sqrt(n_embd), which to a norm is the same as a larger eps.
        inputs = torch.rms_norm(inputs, (width,), self._norm, target.eps * target.n_embd).flatten(1)
        return inputs.add_(self._table(batch.tokens), alpha=width**0.5).mul_(0.5**0.5)


class LayerInput:
    def __init__(self, ctx: RankContext, spec: specs.LayerInput, index: int) -> None:
        prefix = f"blk.{index}."
        self._gpu, self._own = ctx.gpu, slice(index * spec.width, (index + 1) * spec.width)
        self._gate, self._proj = ctx.weights.linear(prefix + "inp_gate"), ctx.weights.linear(prefix + "proj")
        self._glu = gated_unit(ctx.cpu, "geglu") if ctx.cpu else GLUS["geglu"]
        self._norm = PostNorm(ctx, prefix + "post_norm", None, spec.stream_scale and prefix + spec.stream_scale)

    def __call__(self, x: Residual, batch: Batch) -> None:
        assert x.layer_inputs is not None
        gate = self._gate.product(Activations.of(self._gpu, x.settle(), batch.tiled))
        gated = self._glu(gate, x.layer_inputs[:, self._own])
        x += self._norm(self._proj.product(Activations.of(self._gpu, gated, batch.tiled)))
