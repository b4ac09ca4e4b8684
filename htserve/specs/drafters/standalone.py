"""Any small model with the target's vocabulary."""

from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.specs.drafters.separate import ReadModel, Separate
from htserve.specs.header import Header
from htserve.specs.model import ModelSpec
from htserve.specs.tensors import TensorGroup


class Standalone(Separate, frozen=True):
    kind, title = "standalone", "standalone"
    ranks_guesses = True

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return True

    @classmethod
    def read(cls, gguf: Header, target: ModelSpec, read_model: ReadModel) -> Self:
        model, blocks = read_model(gguf), {}
        if model.pooling:
            raise UserError(f"{gguf.metadata.source} generates no text, and so cannot draft. Use a model that does.")
        for index, block in model.blocks.items():
            if block.ffn.operator.active_share < 1:
                raise UserError(f"{gguf.metadata.source} has experts, which a drafter cannot. Use a dense model.")
            blocks[index] = replace(block, mixer=replace(block.mixer, operator=block.mixer.operator.for_drafting()))
        return cls(replace(model, blocks=blocks, n_vocab=target.n_vocab, mtp=None), ())

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        return self.model.groups(gguf)

    def n_block_runs(self, depth: int) -> int:
        return depth * len(self.blocks)
