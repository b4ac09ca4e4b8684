"""Drafters guess the next tokens. A guess counts only if the model picks the same, so none changes the output."""

from htserve.layers.shard import Shard
from htserve.speculative.drafter import Drafter
from htserve.speculative.mtp import Mtp
from htserve.speculative.ngram import Ngram

__all__ = ["Drafter", "make_drafter"]


def make_drafter(shard: Shard) -> Drafter | None:
    match shard.plan.drafter:
        case "mtp":
            return Mtp(shard)
        case "ngram":
            return Ngram(shard)
        case "none":
            return None
