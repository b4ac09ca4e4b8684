"""Chooses the drafter, and how many tokens a step may draft."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.files import holds_mtp
from htserve.checkpoint.header import read_header
from htserve.checkpoint.naming import DRAFTER_FILES, files_beside
from htserve.errors import UserError
from htserve.models import read_drafter, read_model
from htserve.planning.options import Options
from htserve.planning.plan import Device
from htserve.specs import AnyDraft, Header, Models, ModelSpec
from htserve.specs.draft import MAX_DRAFTS
from htserve.specs.drafters import KINDS

DEFAULT_DEPTH = 3
ALGORITHMS = tuple(dict.fromkeys(["auto", "none", "mtp", "ngram", *(kind.kind for kind in KINDS)]))
SYNONYMS = {"nextn": "mtp"}


class Drafting(NamedTuple):
    drafter: str
    depths: tuple[int, ...]  # the engine picks among them by measured acceptance
    draft: AnyDraft | None = None
    topk: int = 1  # see `Plan.draft_topk`


NO_DRAFTING = Drafting("none", (0,))
WITHOUT_A_MODEL: dict[Device, Drafting] = {"cuda": Drafting("ngram", (0, 3, 7)), "cpu": NO_DRAFTING}


def choose_drafting(gguf: Header, target: ModelSpec, options: Options, device: Device) -> list[Drafting]:
    """The choice, and then what may replace it if its model does not fit."""
    choices = _chains(gguf, target, options, device)
    return [_as_tree(choices[0], options)] if options.speculative_eagle_topk > 1 and not target.pooling else choices


def _as_tree(chain: Drafting, options: Options) -> Drafting:
    topk, depth = options.speculative_eagle_topk, options.speculative_num_steps
    if not (chain.draft and chain.draft.ranks_guesses):
        has = f"this one is {chain.drafter}" if chain.drafter != "none" else "there is none"
        raise UserError(
            f"--speculative-eagle-topk needs a drafter that goes a token at a time (mtp, eagle3 or standalone), and "
            f"{has}. Leave the flag out."
        )
    deepest = MAX_DRAFTS // topk
    if depth and depth > deepest:
        raise UserError(
            f"--speculative-num-steps {depth} with --speculative-eagle-topk {topk} makes {depth * topk} guesses, and a "
            f"step checks {MAX_DRAFTS} at most. Lower one of them."
        )
    return chain._replace(depths=tuple(sorted({min(it, deepest) for it in chain.depths})), topk=topk)


def _chains(gguf: Header, target: ModelSpec, options: Options, device: Device) -> list[Drafting]:
    algorithm, depth = _algorithm(options), options.speculative_num_steps
    if algorithm == "none" or target.pooling:
        return [NO_DRAFTING]
    if algorithm == "ngram":
        return [Drafting(algorithm, (depth or DEFAULT_DEPTH,))]
    draft = read_drafter(gguf, target) or target.mtp
    if not draft and algorithm == "auto":
        return [Drafting("ngram", (depth,)) if depth else WITHOUT_A_MODEL[device]]
    if not draft or algorithm not in ("auto", draft.kind):
        raise UserError(_lacking(algorithm, gguf, draft))
    if depth and depth > draft.most_drafts:
        raise UserError(f"--speculative-num-steps is {depth}, but this drafter's block holds {draft.most_drafts}.")
    if depth or algorithm == "mtp":
        return [Drafting(draft.kind, (depth or DEFAULT_DEPTH,), draft)]
    depths = draft.depths if device == "cuda" else (0, min(DEFAULT_DEPTH, draft.most_drafts))
    is_asked_for = algorithm != "auto" or options.speculative_draft_model_path
    return [Drafting(draft.kind, depths, draft), *([] if is_asked_for else [WITHOUT_A_MODEL[device]])]


def with_drafter(
    checkpoint: Checkpoint, options: Options, is_parked: Callable[[Sequence[Path]], object] | None = None
) -> Checkpoint:
    """Adds the file that the options name, or else the first beside the model that is of use.

    A drafter moves the caches, so `auto` takes none that would cost the conversations that are parked without it.
    """
    algorithm = _algorithm(options)
    if path := options.speculative_draft_model_path:
        if algorithm in ("none", "ngram"):
            raise UserError(f"--speculative-algorithm {algorithm} uses no draft model. Leave one of the two flags out.")
        return checkpoint.with_drafter(read_header(Path(path)))
    if algorithm in ("none", "ngram") or (algorithm in ("auto", "mtp") and checkpoint.has_mtp):
        return checkpoint
    notes: list[str] = []
    for file in files_beside(checkpoint.files[0], DRAFTER_FILES):
        try:
            if holds_mtp(header := read_header(file)):  # `open_checkpoint` has judged it
                continue
            joined = checkpoint.with_drafter(header, *notes, f"Drafts come from {file.name}.")
            target = read_model(gguf := Header(joined))
            Models(target, draft := read_drafter(gguf, target)).groups(gguf)
        except UserError as error:
            notes.append(f"{file.name!r} is not used. {error}")
            continue
        if draft and algorithm == "auto" and is_parked and is_parked(checkpoint.files) and not is_parked(joined.files):
            advice = f"--speculative-algorithm {draft.kind} uses it, and drops them."
            return checkpoint.with_notes(f"{file.name} is not used: conversations are parked without it. {advice}")
        if draft and algorithm in ("auto", draft.kind):
            return joined
    return checkpoint.with_notes(*notes)


def _algorithm(options: Options) -> str:
    algorithm = options.speculative_algorithm.lower()
    if (algorithm := SYNONYMS.get(algorithm, algorithm)) not in ALGORITHMS:
        raise UserError(f"--speculative-algorithm {algorithm!r} is unknown. Choose from {', '.join(ALGORITHMS)}.")
    return algorithm


def _lacking(algorithm: str, gguf: Header, draft: AnyDraft | None) -> str:
    if gguf.drafter and draft:
        return f"--speculative-algorithm is {algorithm}, but {gguf.drafter.metadata.source} is for {draft.kind}."
    if algorithm == "mtp":
        return (
            "--speculative-algorithm mtp needs an MTP layer, and this model has none. "
            "Choose auto, ngram or none, or put its mtp-*.gguf file beside it."
        )
    advice = f"--speculative-algorithm {algorithm} needs a draft model. Name it with --speculative-draft-model-path."
    return " ".join([advice, *gguf.checkpoint.notes])
