"""Drafters guess the next tokens. A guess counts only if the model picks the same, so none changes the output."""

from collections.abc import Callable
from typing import Any

from htserve import specs
from htserve.layers.context import RankContext
from htserve.specs import drafters
from htserve.speculative.dflash import DFlash
from htserve.speculative.dflash2 import DFlash2
from htserve.speculative.drafter import Drafter
from htserve.speculative.dspark import DSpark
from htserve.speculative.eagle3 import Eagle3
from htserve.speculative.gemma4_assistant import Gemma4Assistant
from htserve.speculative.mtp import Mtp
from htserve.speculative.ngram import Ngram
from htserve.speculative.standalone import Standalone

__all__ = ["Drafter", "make_drafter"]

DRAFTERS: dict[type, Callable[[RankContext, Any], Drafter]] = {
    specs.Mtp: Mtp,
    drafters.Eagle3: Eagle3,
    drafters.DFlash: DFlash,
    drafters.DFlash2: DFlash2,
    drafters.DSpark: DSpark,
    drafters.Gemma4Assistant: Gemma4Assistant,
    drafters.Standalone: Standalone,
}


def make_drafter(ctx: RankContext) -> Drafter | None:
    if spec := ctx.plan.models.draft:
        return DRAFTERS[type(spec)](ctx, spec)
    return Ngram(ctx) if ctx.plan.drafter == "ngram" else None
