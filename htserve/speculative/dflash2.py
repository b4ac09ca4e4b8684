"""Drafts with a DFlash 2 model, whose selector rescores each place's likeliest tokens by the draft before."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Block
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual, evaluate
from htserve.specs import drafters
from htserve.specs.drafters.dflash2 import SIDES
from htserve.speculative.dflash import DFlash


class Convolution:
    """A causal one along a window's rows, before a sublayer and after it. Its taps depend on the sublayer's input."""

    def __init__(self, ctx: RankContext, spec: drafters.DFlash2, name: str) -> None:
        self._gpu, self._projection = ctx.gpu, ctx.weights.linear(f"{name}_conv_proj")
        self._base = ctx.weights.vector(f"{name}_conv_base").view(SIDES, spec.n_conv_taps, -1, spec.group_size)

    def taps(self, x: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """For each side: fp32 [requests, rows, taps, n_embd]."""
        dynamic = self._projection(Activations.of(self._gpu, x, tiled=True))[0]
        return (dynamic.reshape(batch.n_seqs, batch.width, *self._base.shape[:3], 1) + self._base).flatten(4).unbind(2)


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    """Tap i weighs the row i places back."""
    n_seqs, _, n_taps, n_embd = taps.shape
    reach = pad(x.view(n_seqs, -1, n_embd), (0, 0, n_taps - 1, 0)).unfold(1, n_taps, 1).flip(3).mT
    return (reach * taps).sum(2).flatten(0, 1)


class DFlash2(DFlash[drafters.DFlash2]):
    def __init__(self, ctx: RankContext, spec: drafters.DFlash2) -> None:
        super().__init__(ctx, spec)
        self._convolutions = {
            block.index: [Convolution(self._own, spec, f"blk.{block.index}.{name}") for name in ("attn", "ffn")]
            for block in self._blocks
        }
        self._gate, self._predecessors, self._successors = (
            self._own.weights.linear(f"selector_{name}") for name in ("hidden", "predecessor", "successor")
        )

    def _run(self, block: Block, x: Residual, batch: Batch) -> None:
        for sublayer, convolution in zip((block.mixer, block.ffn), self._convolutions[block.index], strict=True):
            normed = sublayer.norm.floats(x)
            before, after = convolution.taps(normed, batch)
            delta = sublayer.operator(Activations.of(self._ctx.gpu, convolve(normed, before), tiled=True), batch)
            x += sublayer.post_norm(convolve(evaluate(delta), after))

    def _pick(self, hidden: Tensor, req_indices: Tensor, drafts: Tensor, shortlist: Tensor | None) -> None:
        """Each rank rescores its own best tokens, and those that are not among the best of all ranks drop out."""
        (n_seqs, depth, _), top_k, vocab = hidden.shape, self._spec.top_k, self._ctx.rank.vocab
        logits = pad(self._head(hidden.flatten(0, 1), shortlist), (0, top_k), value=-torch.inf)
        best, places = logits.unflatten(0, (n_seqs, depth)).topk(top_k)
        least = self._ctx.tp.all_gather(best).movedim(0, 2).flatten(2).topk(top_k).values[..., -1:]
        best = best.masked_fill(best < least, -torch.inf)
        rows = Activations.of(self._ctx.gpu, hidden.flatten(0, 1), tiled=True)
        gates = self._gate(rows)[0].unflatten(0, (n_seqs, depth))
        successors = self._successors.lookup((places + vocab.start).int().flatten(), 0).unflatten(0, best.shape)
        for index in range(depth):
            batch = self._ctx.batches.window(req_indices, drafts, index, index + 1)
            gated = self._predecessors.lookup(batch.tokens, 0) * gates[:, index]
            scores = best[:, index] + (successors[:, index] * gated[:, None]).sum(2)
            chosen = torch.full_like(logits[:n_seqs], -torch.inf).scatter_(1, places[:, index], scores)
            self._sample(chosen[:, : len(vocab)], batch, drafts[:, index])
