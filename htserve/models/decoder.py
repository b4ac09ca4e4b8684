"""The pre-norm residual skeleton."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from htserve.distributed import Group
from htserve.layers.batch import Batch
from htserve.layers.norm import Norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta, Residual
from htserve.layers.shard import Shard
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
    """A rank's blocks. When ranks are `stages`, the residual stream passes from each to the next."""

    def __init__(self, shard: Shard, blocks: Sequence[Block], stages: Group) -> None:
        self._shard, self._stages = shard, stages
        self.blocks = blocks
        self._token_embd = Embedding(shard) if stages.rank == 0 else None
        self._output_norm = Norm(shard, "output_norm") if stages.rank == stages.size - 1 else None

    def __call__(self, batch: Batch, taps: Collection[int] = ()) -> list[Tensor]:
        """The stream after each block in `taps`, then the normed hidden state. Earlier stages return nothing."""
        stages, states = self._stages, []
        if self._token_embd:
            x = Residual(self._token_embd(batch.tokens))
        else:
            x = Residual(self._shard.empty(batch.n_rows, self._shard.config.n_embd))
            stages.receive(x.values, stages.rank - 1)
        for block in self.blocks:
            block(x, batch)
            if block.index in taps:
                states.append(x.copy())
        if self._output_norm:
            return [*states, self._output_norm.floats(x)]
        stages.send(x.settle(), stages.rank + 1)
        return []
