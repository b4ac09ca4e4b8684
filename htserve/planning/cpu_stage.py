"""Chooses between streaming a dense model's spill to the card at every step, and letting the CPU decode it in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning import figures
from htserve.planning.options import WITH_CPU, Options
from htserve.planning.plan import CpuStagePlan, Part, RankPlan
from htserve.planning.pools import Fit, fit
from htserve.planning.problem import Problem
from htserve.planning.processor import Processor
from htserve.planning.speed import turn_seconds
from htserve.planning.splits import Split
from htserve.specs import Experts, ModelSpec


class Staging(NamedTuple):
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
    problem: Problem, chosen: Fit, usual: Sequence[Problem], processor: Processor | None, parked_without: bool
) -> Staging:
    """`chosen`, with a CPU stage if it should have one. Its split stays. Without a `processor`, only a flag adds one.

    The CPU rounds in its own way, and drafts must change no token. So whether there is a stage, and which sublayers it
    has, follow from the `usual` problems, which have the drafts of a start without flags.
    """
    options, unchanged = problem.options, Staging(problem, chosen, [])
    is_forced = options.device == WITH_CPU
    if is_forced and isinstance(options.cpu_offload_gb, int | float):
        problem, chosen = _spilling(problem, chosen, (math.inf,) * len(chosen.ranks))
    elif could_use_cpu(problem.target, chosen.ranks, options) and (processor or is_forced):
        usual_problem, usual_fit = _first_with_room(usual, chosen.split) or (problem, chosen)
        if not is_forced:
            assert processor
            is_chosen, reason = _judge(usual_problem, usual_fit, processor, parked_without)
            unchanged.reasons.append(reason)
            if not is_chosen:
                return unchanged
        problem, chosen = _spilling(problem, chosen, tuple(rank.offload.freed_bytes for rank in usual_fit.ranks))
    elif not is_forced:
        return unchanged
    if obstacle := _obstacle(problem.target, chosen.ranks):
        if not is_forced:
            return unchanged._replace(reasons=[])
        raise UserError(f"--device {WITH_CPU} does not suit this model: {obstacle}. Leave the flag out.")
    if not streamed_matrices(chosen.ranks):
        return unchanged._replace(
            reasons=["No sublayer is in RAM, so the CPU has none. --cpu-offload-gb N gives it N GiB."]
        )
    return Staging(problem, _staged(chosen, processor or Processor()), unchanged.reasons)


def _obstacle(target: ModelSpec, ranks: Sequence[RankPlan]) -> str | None:
    if target.pooling:
        return "a CPU stage only decodes, which an embedding model never does"
    if any(isinstance(block.ffn.operator, Experts) for block in target.blocks.values()):
        return "a CPU stage takes no experts, which have a cache on the card instead"
    if any(part.stack for parts in streamed_matrices(ranks) for part in parts):
        return "a CPU stage takes no latent attention, and the FFNs alone free too little of the card"
    return None


def _judge(problem: Problem, streaming: Fit, processor: Processor, parked_without: bool) -> tuple[bool, str]:
    """Whether to have a stage, and why."""
    streamed, staged = (turn_seconds(problem, it.split, it) for it in (streaming, _staged(streaming, processor)))
    turn = f"an estimated {staged:.0f} s for a turn with the usual drafts, against {streamed:.0f} s by streaming"
    if staged * figures.CPU_STAGE_GAIN > streamed:
        return False, f"Not a CPU stage: {turn}."
    if parked_without and problem.options.cpu_offload_gb != "auto":
        return (
            False,
            f"Kept the snapshot's plan, which has no CPU stage. --cpu-offload-gb auto leaves it for one: {turn}.",
        )
    return True, f"Chose a CPU stage: {turn} (--device cuda)."


def _first_with_room(problems: Sequence[Problem], split: Split) -> tuple[Problem, Fit] | None:
    for problem in (replace(problem, spills="layers") for problem in problems):
        if (fitted := fit(problem, split)).room_tokens >= problem.goal_tokens:
            return problem, fitted
    return None


def _spilling(problem: Problem, chosen: Fit, least_freed: tuple[float, ...]) -> tuple[Problem, Fit]:
    """With so many bytes off each rank's card, as far as the RAM goes. It stays as it is if that would cost context."""
    wider = replace(problem, spills="layers", least_freed=least_freed)
    fitted = fit(wider, chosen.split)
    return (wider, fitted) if fitted.room_tokens >= min(chosen.room_tokens, wider.spill_tokens) else (problem, chosen)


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
