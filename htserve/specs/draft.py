"""What the planner and the runtime ask of a draft model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from htserve.specs.header import Header
from htserve.specs.tensors import TensorGroup

if TYPE_CHECKING:
    from htserve.specs.model import Block

MAX_DRAFTS = 15


class Draft(Struct, frozen=True, tag=True):
    kind: ClassVar[str]  # as --speculative-algorithm names it
    title: ClassVar[str]
    noun: ClassVar[str] = "drafter"
    follows_hidden: ClassVar[bool] = False  # its row for a token reads the target's state at the token before
    ranks_guesses: ClassVar[bool] = False  # it drafts a token at a time, and its runners-up can be a tree's leaves

    @property
    def blocks(self) -> dict[int, "Block"]:
        raise NotImplementedError

    def groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        """`gguf` and `n_vocab` are the target's."""
        raise NotImplementedError

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's blocks whose input it reads. One past the last stands for the input of the output norm."""
        return ()

    @property
    def most_drafts(self) -> int:
        return MAX_DRAFTS

    @property
    def depths(self) -> tuple[int, ...]:
        """Those that are worth measuring on a GPU."""
        return 0, 1, 3, 5, 7

    def n_block_runs(self, depth: int) -> int:
        """What a step's graphs hold, beyond one run of each block."""
        return 0
