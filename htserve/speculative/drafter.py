"""What the runtime asks of a drafter."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from htserve.layers.batch import Batch


class Drafter(Protocol):
    """Both methods run inside CUDA graphs, so they keep to fixed shapes and never wait for the device."""

    taps: tuple[int, ...]  # the blocks whose output it reads, besides the final hidden state; all on its own stage

    def observe(self, batch: Batch, states: Sequence[Tensor]) -> None:
        """Follows every pass of the model, prefill and verification alike, before any row is accepted.

        states: fp32 [rows, n_embd] for each tap, then the hidden state after the output norm.
        """

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        """Writes up to `depth` tokens into each request's row of `drafts`, and -1 after the last if there are fewer.

        shortlist: the tiles of the head that are worth scoring, if not all are.
        """
