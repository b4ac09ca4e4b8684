"""What the runtime asks of a drafter."""

from collections.abc import Sequence
from typing import Protocol, cast

from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.decoder import Block
from htserve.layers.quantization.gguf import Activations


class Drafter(Protocol):
    """Both methods run inside CUDA graphs, so they keep to fixed shapes and never wait for the device."""

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> Tensor | None:
        """Follows every pass of the model, prefill and verification alike, before any row is accepted.

        It gets the stream at each of its spec's taps and after the output norm, all fp32 [rows, n_embd]. Of the rows
        that it returns, each request's last accepted one is kept in `Caches.last_hidden`.
        """

    def propose(self, req_indices: Tensor, drafts: Tensor, depth: int, shortlist: Tensor | None) -> None:
        """Writes up to `depth` tokens into each request's row of `drafts`, and -1 after the last if there are fewer.

        shortlist: the tiles of the head that are worth scoring, if not all are.
        """


class _CachingMixer(Protocol):
    def remember(self, x: Activations, batch: Batch) -> None: ...


def remember(block: Block, x: Activations, batch: Batch) -> None:
    """Caches the KV that the block's attention makes of `x`, and computes nothing else."""
    cast(_CachingMixer, block.mixer.operator).remember(x, batch)
