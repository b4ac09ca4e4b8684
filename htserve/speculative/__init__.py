"""Drafters guess the next tokens. A guess counts only if the model picks the same, so none changes the output."""

from htserve.layers.context import RankContext
from htserve.speculative.drafter import Drafter
from htserve.speculative.mtp import Mtp
from htserve.speculative.ngram import Ngram

__all__ = ["Drafter", "make_drafter"]


def make_drafter(ctx: RankContext) -> Drafter | None:
    match ctx.plan.drafter:
        case "mtp":
            return Mtp(ctx)
        case "ngram":
            return Ngram(ctx)
        case "none":
            return None
