"""The pre-norm residual skeleton."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Residual
from htserve.layers.vocabulary import Embedding


class Sublayer(Protocol):
    def __call__(self, x: Activations, batch: Batch) -> Delta:
        """What it adds to the residual stream."""


@dataclass(frozen=True)
class Block:
    index: int
    attn_norm: Norm
    mixer: Sublayer
    ffn_norm: Norm
    ffn: Sublayer

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.mixer(self.attn_norm(x, batch), batch)
        x += self.ffn(self.ffn_norm(x, batch), batch)


class Decoder:
    """A rank's blocks. When ranks are `pp`, the residual stream passes from each to the next."""

    def __init__(self, ctx: RankContext, blocks: Sequence[Block], pp: Communicator) -> None:
        self._ctx, self._pp = ctx, pp
        self.blocks = blocks
        self._token_embd = Embedding(ctx) if pp.rank == 0 else None
        self._output_norm = Norm(ctx, "output_norm") if pp.rank == pp.size - 1 else None

    def __call__(self, batch: Batch, taps: Collection[int] = ()) -> list[Tensor]:
        """The stream after each block in `taps`, then the normed hidden state. Earlier stages return nothing."""
        pp, states = self._pp, []
        if self._token_embd:
            x = Residual(self._token_embd(batch.tokens))
        else:
            x = Residual(self._ctx.empty(batch.n_rows, self._ctx.config.n_embd))
            pp.receive(x.values, pp.rank - 1)
        for block in self.blocks:
            block(x, batch)
            if block.index in taps:
                states.append(x.copy())
        if self._output_norm:
            return [*states, self._output_norm.floats(x)]
        pp.send(x.settle(), pp.rank + 1)
        return []
