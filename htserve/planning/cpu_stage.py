"""Chooses between streaming a dense model's spill to the card at every step, and letting the CPU decode it in place.

The CPU rounds in its own way, and drafts must change no token. So whether there is a stage, and which sublayers it has,
follow from the *usual* problems: those with the drafts of a start without flags, and then with what may replace them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning import figures
from htserve.planning.offload import CpuStagePlan
from htserve.planning.options import WITH_CPU, Options
from htserve.planning.plan import Part, RankPlan
from htserve.planning.pools import Fit, fit
from htserve.planning.problem import Problem
from htserve.planning.processor import Processor
from htserve.planning.speed import turn_seconds
from htserve.planning.splits import Split
from htserve.specs import Experts, ModelSpec

NOTHING_TO_TAKE = "No sublayer is in RAM, so the CPU has none. --cpu-offload-gb N gives it up to N GiB."
FOLLOWS_DRAFTS = (
    "The CPU's share follows the memory that these drafts take, so other drafts may round differently. "
    f"--device {WITH_CPU} with --cpu-offload-gb N fixes the share."
)


class Weighed(NamedTuple):
    problem: Problem
    fit: Fit
    reasons: list[str]


def streamed_matrices(ranks: Sequence[RankPlan]) -> list[tuple[Part, ...]]:
    return [it for rank in ranks for it in rank.layout.matrices_in(*rank.offload.streaming.runs)]


def could_use_cpu(target: ModelSpec, ranks: Sequence[RankPlan], options: Options) -> bool:
    """Whether a CPU stage is asked for or worth weighing. Only then is the CPU worth measuring."""
    links = [rank.card.link for rank in ranks if rank.card and rank.offload.streaming.sublayers]
    if not links or _obstacle(target, ranks):
        return False
    return options.device == WITH_CPU or (options.device == "auto" and min(links) < figures.FAST_LINK)


def weigh_cpu_stage(
    problem: Problem, chosen: Fit, usual: Sequence[Problem], processor: Processor, parked_without: bool
) -> Weighed:
    """`chosen`, with a CPU stage if it should have one. Its split stays as it is."""
    options = problem.options
    if options.device == WITH_CPU:
        return _as_asked(problem, chosen, usual, processor)
    if not could_use_cpu(problem.target, chosen.ranks, options):
        return Weighed(problem, chosen, [])
    judged, streaming = _first_with_room(usual, chosen.split) or (problem, chosen)
    if _obstacle(problem.target, streaming.ranks):
        return Weighed(problem, chosen, [])
    streamed, staged = (turn_seconds(judged, it.split, it) for it in (streaming, _staged(streaming, processor)))
    turn = f"an estimated {staged:.0f} s for a turn with the usual drafts, against {streamed:.0f} s by streaming"
    if staged * figures.CPU_STAGE_GAIN > streamed:
        return Weighed(problem, chosen, [f"Not a CPU stage: {turn}."])
    if parked_without and options.cpu_offload_gb != "auto":
        reason = f"Kept the snapshot's plan, which has no CPU stage. --cpu-offload-gb auto leaves it for one: {turn}."
        return Weighed(problem, chosen, [reason])
    problem, chosen, reasons = _like(streaming, problem, chosen)
    return Weighed(problem, _staged(chosen, processor), [f"Chose a CPU stage: {turn} (--device cuda).", *reasons])


def _as_asked(problem: Problem, chosen: Fit, usual: Sequence[Problem], processor: Processor) -> Weighed:
    """A number of GiB is taken in full, whether the cards need the room or not."""
    spilled = Weighed(problem, chosen, [])
    if problem.options.cpu_offload_gb not in (None, "auto"):
        spilled = _spilling(problem, chosen, (math.inf,) * len(chosen.ranks))
    elif streamed_matrices(chosen.ranks) and (found := _first_with_room(usual, chosen.split)):
        spilled = _like(found[1], problem, chosen)
    if obstacle := _obstacle(problem.target, spilled.fit.ranks):
        raise UserError(f"--device {WITH_CPU} does not suit this model: {obstacle}. Leave the flag out.")
    if not streamed_matrices(spilled.fit.ranks):
        return Weighed(problem, chosen, [NOTHING_TO_TAKE])
    return spilled._replace(fit=_staged(spilled.fit, processor))


def _obstacle(target: ModelSpec, ranks: Sequence[RankPlan]) -> str | None:
    if target.pooling:
        return "a CPU stage only decodes, which an embedding model never does"
    if any(isinstance(block.ffn.operator, Experts) for block in target.blocks.values()):
        return "a CPU stage takes no experts, which have a cache on the card instead"
    if any(part.stack for parts in streamed_matrices(ranks) for part in parts):
        return "a CPU stage takes no latent attention, and some of that would be in RAM"
    return None


def _first_with_room(problems: Sequence[Problem], split: Split) -> tuple[Problem, Fit] | None:
    for problem in (replace(problem, spills="layers") for problem in problems):
        if (fitted := fit(problem, split)).room_tokens >= problem.goal_tokens:
            return problem, fitted
    return None


def _like(usual: Fit, problem: Problem, chosen: Fit) -> Weighed:
    """With the usual sublayers in RAM, or more if its own drafts need the room.

    A start without drafts does not read a separate drafter's file, and so cannot leave room for it.
    """
    problem, chosen, _ = _spilling(problem, chosen, tuple(rank.offload.freed_bytes for rank in usual.ranks))
    own, usually = (
        [[it.position for it in rank.offload.streaming.sublayers] for rank in each.ranks] for each in (chosen, usual)
    )
    is_separate = problem.models.draft not in (None, problem.target.mtp)
    return Weighed(problem, chosen, [FOLLOWS_DRAFTS] * (is_separate or own != usually))


def _spilling(problem: Problem, chosen: Fit, least_freed: tuple[float, ...]) -> Weighed:
    """With so many bytes off each card, as far as the RAM goes. It stays as it is if that would cost context."""
    wider = replace(problem, spills="layers", least_freed=least_freed)
    if (fitted := fit(wider, chosen.split)).room_tokens < min(chosen.room_tokens, wider.spill_tokens):
        return Weighed(problem, chosen, [])
    return Weighed(wider, fitted, [])


def _staged(fitted: Fit, processor: Processor) -> Fit:
    """The ranks of a tensor split share the threads, and the stages of a pipeline take turns on them."""
    ranks, n_ranks = list(fitted.ranks), len(fitted.ranks)
    for stage in fitted.split.stages:
        streaming = [ranks[index] for index in stage if ranks[index].offload.streaming.sublayers]
        for rank in streaming:
            matrices = streamed_matrices([rank])
            paces = [(part.n_bytes, processor.pace(part.type, n_ranks)) for parts in matrices for part in parts]
            cpu_stage = CpuStagePlan(
                n_threads=max(1, processor.n_threads(n_ranks) // len(streaming)),
                first_row_seconds=sum(n * it.first_row for n, it in paces) + len(matrices) * figures.HANDOVER_SECONDS,
                row_seconds=sum(n * it.further_row for n, it in paces),
                measured=bool(processor.paces),
            )
            layout = replace(rank.layout, panel_runs=rank.offload.streaming.runs)
            ranks[rank.index] = replace(rank, layout=layout, offload=replace(rank.offload, cpu_stage=cpu_stage))
    return replace(fitted, ranks=tuple(ranks))
