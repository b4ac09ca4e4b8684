"""Drafts with a small model of the same vocabulary, which follows the conversation in caches of its own."""

from collections.abc import Sequence

from torch import Tensor

from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.decoder import Decoder
from htserve.specs import drafters
from htserve.speculative.chain import Chain
from htserve.speculative.separate import DraftHead, own_context


class Standalone(Chain):
    def __init__(self, ctx: RankContext, spec: drafters.Standalone) -> None:
        super().__init__(ctx)
        self._decoder, self._head = Decoder(own_context(ctx), Communicator.solo()), DraftHead(ctx)

    def observe(self, batch: Batch, tapped: Sequence[Tensor], hidden: Tensor) -> None:
        """It takes every pass that the target takes, so its caches are as right, whoever made the drafts."""
        self._forward(batch)

    def _step(self, batch: Batch, index: int, state: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._head(self._forward(batch), shortlist), state

    def _forward(self, batch: Batch) -> Tensor:
        ((hidden,),) = self._decoder([batch])
        return hidden
