"""`make_plan`: from a header, the cards and the options to a plan, or to a refusal that says what would fit."""

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.planning.automatic import Choice, choose
from htserve.planning.budget import buckets, page_tokens
from htserve.planning.cards import pick_card
from htserve.planning.context import read_target
from htserve.planning.cpu_stage import weigh_cpu_stage
from htserve.planning.dp_attention import dp_attention_split
from htserve.planning.drafting import Drafting, choose_drafting
from htserve.planning.figures import GIB
from htserve.planning.host import total_host_bytes
from htserve.planning.keeping import (
    earlier_split,
    keep_parked,
    keep_revision,
    parked_without_cpu_stage,
    parked_without_offload,
)
from htserve.planning.options import MAX_RANKS, NO_MMPROJ, WITH_CPU, Options
from htserve.planning.plan import FIRST_REVISION, Card, Device, Plan, PrefillCost, Sharing
from htserve.planning.pools import Fit, fit, held_tokens
from htserve.planning.problem import Problem
from htserve.planning.processor import Processor
from htserve.planning.refusals import forbidden_offload, ram_advice, ram_shortage, remedy, shortage
from htserve.planning.sgl import for_sgl
from htserve.planning.speed import estimate, prefill_cost
from htserve.planning.splits import Split
from htserve.specs import Models
from htserve.specs.towers import read_tower
from htserve.specs.vision import Tower


class _Unplaceable(Exception):
    """Ranks that cannot be had as asked. The refusal goes on to name ones that can."""


def make_plan(
    checkpoint: Checkpoint,
    cards: Sequence[Card],
    options: Options,
    parked: Sequence[Sharing] = (),
    host_bytes: int | None = None,
    ram_bytes: float = math.inf,
    processor: Processor | None = None,
) -> Plan:
    """Touches no device. `parked` are this model's snapshots, newest first.

    CPU ranks share `host_bytes`, which is all that the machine or container has unless given. A plan that offloads
    weights keeps within `ram_bytes`, its processes included. Without a `processor`, only a flag adds a CPU stage.
    """
    options.check()
    plan_under = partial(_plan, checkpoint, cards, options, parked, host_bytes, ram_bytes, processor)
    return keep_revision(plan_under, cards, parked)


def _plan(
    checkpoint: Checkpoint,
    cards: Sequence[Card],
    options: Options,
    parked: Sequence[Sharing],
    host_bytes: int | None,
    ram_bytes: float,
    processor: Processor | None,
    revision: int,
) -> Plan:
    gguf, target = read_target(checkpoint, options)
    device = _device(cards, options)
    drafting, *fallbacks = choose_drafting(gguf, target, options, device)
    host_bytes = host_bytes or total_host_bytes()

    def problems_with(vision: Tower | None, draftings: Sequence[Drafting] = (drafting, *fallbacks)) -> list[Problem]:
        pairs = [(Models(target, each.draft, vision), each) for each in draftings]
        return [
            Problem(its, its.groups(gguf), options, device, each, host_bytes, ram_bytes, revision=revision)
            for its, each in pairs
        ]

    problems = problems_with(vision := None if target.pooling else read_tower(gguf))
    try:
        problem, (chosen, reasons) = _decide(problems, cards, parked)
    except UserError:
        if not vision or options.mmproj:
            raise
        problem, (chosen, reasons) = _decide(problems := problems_with(None), cards, parked)
    if earlier := _as_parked(problems, chosen, cards, parked):
        problem, (chosen, reasons) = earlier
    elif kept := keep_parked(problem, chosen, parked):
        chosen, reasons = kept, [f"Kept the snapshot's split, which is nearly the best: {kept.split.flags()}"]
    if device == "cuda" and (processor or options.device == WITH_CPU):
        unflagged = replace(options, speculative_algorithm="auto", speculative_num_steps=None, speculative_eagle_topk=1)
        usual = problems_with(problem.models.vision, choose_drafting(gguf, target, unflagged, device))
        parked_without = parked_without_cpu_stage(cards, parked)
        problem, chosen, why = weigh_cpu_stage(problem, chosen, usual, processor or Processor(), parked_without)
        reasons += why
    if drafting.draft and not problem.models.draft:
        reasons.append(f"The {drafting.draft.title} {drafting.draft.noun} does not fit, and is left out.")
    if vision and checkpoint.projector:
        name = checkpoint.projector.path.name
        used = f"Images are read with {name}. --mmproj {NO_MMPROJ} saves its memory."
        reasons.append(used if problem.models.vision else f"{name} does not fit, so images are not read.")

    for card in dict.fromkeys(chosen.split.cards):
        if card and (headroom := problem.headroom_bytes(card)):
            reasons.append(
                f"{headroom / GIB:g} GiB of card {card.index} stay free for the desktop. "
                "--rank-auto-reserve-mib replaces both that and the reserve."
            )

    context_length = chosen.context
    if context_length < problem.wanted_context:
        reasons.append(f"Memory limits the context to {context_length:,} of {problem.wanted_context:,} tokens.")
        if problem.spills != "nothing" and context_length >= problem.spill_tokens:
            reasons.append("A larger --context-length moves more weights to RAM, and a smaller one fewer.")
        elif problem.spills != "nothing":
            reasons += ram_advice(replace(problems[0], spills="layers"), chosen.split)
    if device == "cpu" and options.device == "auto":
        reasons.append("No NVIDIA GPU was found, so the model runs on the CPU.")
    return Plan(
        files=tuple(map(str, checkpoint.files)),
        models=problem.models,
        device=device,
        ranks=tuple(map(for_sgl, chosen.ranks)) if options.gguf_kernels == "sgl" else chosen.ranks,
        pipeline_parallel=chosen.split.pipeline_parallel,
        context_parallel=chosen.split.kv_ratio is not None,
        kv_dtype=options.kv_cache_dtype,
        context_length=context_length,
        page_tokens=page_tokens(chosen.split),
        n_pages=chosen.n_pages,
        max_running=chosen.max_running,
        n_slots=chosen.n_slots,
        chunk_tokens=chosen.chunk_tokens,
        buckets=buckets(chosen.max_running),
        drafter=problem.drafting.drafter,
        draft_depths=problem.drafting.depths,
        draft_topk=problem.drafting.topk,
        kernels=options.gguf_kernels,
        revision=problem.revision,
        allow_low_precision=options.accumulation_dtype == "auto",
        reasons=(*checkpoint.notes, *reasons),
        estimate=estimate(problem, chosen) if device == "cuda" else None,
        prefill_cost=prefill_cost(problem, chosen.split) if device == "cuda" else PrefillCost(),
        pass_chunks=problem.pass_chunks,
        ratio=chosen.split.ratio,
        stage_ratios=chosen.split.stage_ratios,
        dp_attention=chosen.split.dp_attention,
    )


def _device(cards: Sequence[Card], options: Options) -> Device:
    if options.device == "cpu":
        return "cpu"
    if not cards and (options.device != "auto" or options.rank_gpu_id or options.gguf_kernels == "sgl"):
        raise UserError("No NVIDIA GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu.")
    return "cuda" if cards else "cpu"


def _decide(problems: Sequence[Problem], cards: Sequence[Card], parked: Sequence[Sharing]) -> tuple[Problem, Choice]:
    """All weights on the cards, if that leaves enough context. Otherwise as little as possible is spilled."""
    problem, choice = resident = _first_with_room(problems, cards)
    options = problem.options
    may_spill = problem.device == "cuda" and not options.against_offload
    if may_spill and held_tokens(problem, choice.fit) < problem.spill_tokens:
        spilled = _spilling(problems, cards)
        if held_tokens(problem, spilled[1].fit) <= held_tokens(problem, choice.fit) and _fits(problem, choice.fit):
            return resident
        if _fits(problem, choice.fit) and options.cpu_offload_gb is None and parked_without_offload(cards, parked):
            choice.reasons.append(
                "Kept the snapshot's plan, which has all weights on the cards. "
                f"--cpu-offload-gb auto leaves it for one with {spilled[1].fit.room_tokens:,} tokens of context."
            )
            return resident
        problem, choice = spilled
    if _fits(problem, choice.fit):
        return problem, choice
    unlimited = replace(problem.with_ample_ram(), spills="layers")
    ram_would_do = problem.device == "cuda" and _fits(problem, _place(unlimited, cards).fit)
    if ram_would_do and may_spill:
        raise UserError(ram_shortage(problem, choice.fit))
    causes = [shortage(problem, choice.fit), *([forbidden_offload(problem)] if ram_would_do else [])]
    raise UserError(" ".join([*causes, _other_split(problems, cards) or remedy(problem, choice.fit)]))


def _as_parked(
    problems: Sequence[Problem], fresh: Fit, cards: Sequence[Card], parked: Sequence[Sharing]
) -> tuple[Problem, Choice] | None:
    """The plan that an earlier release parked, unless it no longer fits or the fresh one is the same."""
    if problems[0].device == "cpu" or not (split := earlier_split(fresh.split, cards, parked, problems[0].options)):
        return None
    for problem in (replace(problem, revision=FIRST_REVISION) for problem in problems):
        if _fits(problem, kept := fit(problem, split)):
            reason = (
                f"Kept the plan of a snapshot from an earlier release: {split.flags()}. Deleting the snapshot, or "
                f"--cpu-offload-gb auto, leaves it for {fresh.split.flags()} with {fresh.context:,} tokens of context."
            )
            is_same = (kept.ranks, kept.context) == (fresh.ranks, fresh.context)
            return None if is_same else (problem, Choice(kept, [reason]))
    return None


def _first_with_room(problems: Sequence[Problem], cards: Sequence[Card]) -> tuple[Problem, Choice]:
    """The first that reaches its goal, or else the last, which needs the least."""
    for problem in problems:
        try:
            choice = _place(problem, cards)
        except _Unplaceable as fault:
            advice = _other_split(problems, cards) or "Change the ratios, or leave them out."
            raise UserError(f"{fault} {advice}") from None
        if held_tokens(problem, choice.fit) >= problem.goal_tokens:
            break
    if problem is not problems[0]:  # a little more memory would bring the MTP layer back, with only the goal
        choice = choice._replace(fit=replace(choice.fit, context=min(choice.fit.context, problem.goal_tokens)))
    return problem, choice


def _spilling(problems: Sequence[Problem], cards: Sequence[Card]) -> tuple[Problem, Choice]:
    """A dense model loses no speed with its embedding alone in RAM, so it tries that with even the leanest pools."""
    if not problems[0].is_sparse:
        problem = replace(problems[0], spills="embedding")
        if (choice := _place(problem, cards)).fit.room_tokens >= problem.spill_tokens:
            return problem, choice
    return _first_with_room([replace(problem, spills="layers") for problem in problems], cards)


def _place(problem: Problem, cards: Sequence[Card]) -> Choice:
    options = problem.options
    n_ranks = options.n_ranks or 1
    for flag, weights in options.ratios.items():
        if len(weights) != n_ranks:
            first = "--rank-gpu-id" if options.rank_gpu_id else next(iter(options.ratios))
            raise _Unplaceable(
                f"{flag} has {len(weights)} entries and {first} has {n_ranks}, but each takes one for each rank."
            )
    if (n_stages := len(options.rank_layer_ratio or ())) > problem.target.n_layers:
        raise _Unplaceable(f"--rank-layer-ratio asks for {n_stages} stages of {problem.target.n_layers} layers.")

    ratio = options.rank_layer_ratio if n_stages > 1 else options.ratios.get("--rank-tp-ratio")
    chosen: tuple[Card | None, ...] = (None,) * n_ranks
    if problem.device == "cuda":
        chosen = own = _rank_cards(cards, options)
        if ratio is None and not options.enable_dp_attention:
            return choose(problem, own, fixed=bool(options.n_ranks or options.rank_kv_ratio))
    if options.enable_dp_attention:
        return Choice(fit(problem, dp_attention_split(problem, chosen)), [])
    if n_ranks == 1:
        return Choice(fit(problem, Split(chosen, (1,))), [])
    split = Split(chosen, ratio or (1,) * n_ranks, n_stages > 1, options.rank_vocab_ratio, options.rank_kv_ratio)
    if n_ranks > n_stages > 1:
        split = replace(split, stage_ratios=options.stage_ratios)
    return Choice(fit(problem, split), [])


def _rank_cards(cards: Sequence[Card], options: Options) -> tuple[Card, ...]:
    """The ranks' cards or, if nothing says how many ranks there are, the cards to choose from."""
    if options.rank_gpu_id:
        picked = [pick_card(cards, name) for name in options.rank_gpu_id]
        if None in picked:
            known = ", ".join(f"{card.index} ({card.name})" for card in cards)
            raise _Unplaceable(
                f"--rank-gpu-id names {options.rank_gpu_id[picked.index(None)]!r}; the cards are {known}."
            )
        return tuple(card for card in picked if card)
    if (options.n_ranks or 0) > len(cards):
        flag = next(iter(options.ratios), None)
        asker = f"{flag} has {options.n_ranks} entries" if flag else f"--dp-size is {options.dp_size}"
        present = f"{len(cards)} card{'s' * (len(cards) > 1)}"
        raise _Unplaceable(f"{asker} for {present}; a repeat in --rank-gpu-id puts several ranks on one.")
    return tuple(cards[: options.n_ranks or (MAX_RANKS if options.fixes_split else None)])


def _fits(problem: Problem, candidate: Fit) -> bool:
    return candidate.room_tokens >= problem.least_tokens


def _other_split(problems: Sequence[Problem], cards: Sequence[Card]) -> str | None:
    """What would have been chosen, had the user left the ranks alone."""
    options = problems[0].options
    if problems[0].device == "cpu" or not options.fixes_split or cards[-1].node:
        return None
    options = replace(options, rank_gpu_id=None, rank_tp_ratio=None, rank_layer_ratio=None)
    lead = "Without --enable-dp-attention, this" if options.enable_dp_attention else "This"
    options = replace(options, rank_vocab_ratio=None, rank_kv_ratio=None, dp_size=1, enable_dp_attention=False)
    for problem in problems:
        other = choose(replace(problem, options=options), tuple(cards), fixed=False).fit
        if _fits(problem, other):
            return f"{lead} would fit: {other.split.flags()}"
    return None
