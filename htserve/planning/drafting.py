"""Chooses the drafter, and how many tokens a step may draft."""

from typing import NamedTuple

from htserve.errors import UserError
from htserve.planning.options import Options
from htserve.planning.plan import Device, DrafterKind
from htserve.specs import Models, ModelSpec


class Drafting(NamedTuple):
    drafter: DrafterKind
    depths: tuple[int, ...]

    def models(self, target: ModelSpec) -> Models:
        return Models(target, target.mtp if self.drafter == "mtp" else None)


NO_DRAFTING = Drafting("none", (0,))
DEFAULT_DEPTH = 3
DRAFTERS: dict[str, DrafterKind] = {"none": "none", "mtp": "mtp", "nextn": "mtp", "ngram": "ngram"}
# By device, and by whether the model has an MTP layer. The engine picks among the depths by measured acceptance.
AUTOMATIC: dict[tuple[Device, bool], Drafting] = {
    ("cuda", True): Drafting("mtp", (0, 1, 3, 5, 7)),
    ("cuda", False): Drafting("ngram", (0, 3, 7)),
    ("cpu", True): Drafting("mtp", (0, 3)),
    ("cpu", False): NO_DRAFTING,
}


def choose_drafting(target: ModelSpec, options: Options, device: Device) -> Drafting:
    if target.pooling:
        return NO_DRAFTING
    algorithm, depth = options.speculative_algorithm.lower(), options.speculative_num_steps
    if algorithm == "auto":
        if depth is None:
            return AUTOMATIC[device, target.mtp is not None]
        algorithm = "mtp" if target.mtp else "ngram"
    if algorithm not in DRAFTERS:
        raise UserError(f"--speculative-algorithm {algorithm!r} is unknown. Choose auto, none, mtp or ngram.")
    drafter = DRAFTERS[algorithm]
    if drafter == "mtp" and not target.mtp:
        raise UserError(
            "--speculative-algorithm mtp needs an MTP layer, and this model has none. "
            "Choose auto, ngram or none, or put its mtp-*.gguf file beside it."
        )
    return NO_DRAFTING if drafter == "none" else Drafting(drafter, (depth or DEFAULT_DEPTH,))
