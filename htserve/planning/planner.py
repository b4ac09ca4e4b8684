"""`make_plan`: from a header, the cards and the options to a plan, or to a refusal that says what would fit."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.models import read_model
from htserve.planning.automatic import Choice, choose
from htserve.planning.budget import buckets, page_tokens
from htserve.planning.cards import pick_card
from htserve.planning.drafting import AUTOMATIC, choose_drafting
from htserve.planning.figures import GIB
from htserve.planning.keeping import keep_parked
from htserve.planning.options import MAX_RANKS, Options
from htserve.planning.plan import Card, Device, Plan, Sharing
from htserve.planning.pools import Fit, fit
from htserve.planning.problem import Problem
from htserve.planning.sgl import for_sgl
from htserve.planning.speed import estimate
from htserve.planning.splits import Split
from htserve.specs import Header, ModelSpec
from htserve.specs.caches import KV_FORMATS
from htserve.specs.tensors import file_bytes

HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Unplaceable(Exception):
    """Ranks that cannot be had as asked. The refusal goes on to name ones that can."""


def make_plan(
    checkpoint: Checkpoint,
    cards: Sequence[Card],
    options: Options,
    parked: Sequence[Sharing] = (),
    host_bytes: int = HOST_BYTES,
) -> Plan:
    """Touches no device. `parked` are this model's snapshots, newest first. CPU ranks share `host_bytes`."""
    options.check()
    gguf = Header(checkpoint)
    target = read_model(gguf)
    _check_context(target, options)
    device = _device(cards, options)
    drafting = choose_drafting(target, options, device)
    fallbacks = [AUTOMATIC[device, False]] if drafting == AUTOMATIC[device, True] else []
    problems = [
        Problem(each.models(target), each.models(target).groups(gguf), options, device, each, host_bytes)
        for each in (drafting, *fallbacks)
    ]
    problem, (chosen, reasons) = _first_that_fits(problems, cards)
    if kept := keep_parked(problem, chosen, parked):
        chosen, reasons = kept, [f"Kept the snapshot's split, which is nearly the best: {kept.split.flags()}"]
    if problem.drafting != drafting:
        reasons.append("The MTP layer does not fit, and is left out.")

    context_length = min(problem.wanted_context, chosen.room_tokens)
    if context_length < problem.wanted_context:
        reasons.append(f"Memory limits the context to {context_length:,} of {problem.wanted_context:,} tokens.")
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
        kernels=options.gguf_kernels,
        reasons=(*checkpoint.notes, *reasons),
        estimate=estimate(problem, chosen.split) if device == "cuda" else None,
        ratio=chosen.split.ratio,
    )


def _check_context(target: ModelSpec, options: Options) -> None:
    if (options.context_length or 0) > target.context_length:
        raise UserError(
            f"--context-length is {options.context_length:,}, but this model attends to at most "
            f"{target.context_length:,} tokens. Lower it, or leave it out."
        )


def _device(cards: Sequence[Card], options: Options) -> Device:
    if options.device == "cpu":
        return "cpu"
    if not cards and (options.device == "cuda" or options.rank_gpu_id or options.gguf_kernels == "sgl"):
        raise UserError("No NVIDIA GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu.")
    return "cuda" if cards else "cpu"


def _first_that_fits(problems: Sequence[Problem], cards: Sequence[Card]) -> tuple[Problem, Choice]:
    """A refusal speaks of the last, which needs the least."""
    for problem in problems:
        try:
            choice = _place(problem, cards)
        except _Unplaceable as fault:
            remedy = _other_split(problems, cards) or "Change the ratios, or leave them out."
            raise UserError(f"{fault} {remedy}") from None
        if _fits(problem, choice.fit):
            return problem, choice
    remedy = _other_split(problems, cards) or _remedy(problem, choice.fit)
    raise UserError(f"{_shortage(problem, choice.fit)} {remedy}")


def _place(problem: Problem, cards: Sequence[Card]) -> Choice:
    options = problem.options
    n_ranks = options.n_ranks or 1
    for flag, weights in options.ratios.items():
        if len(weights) != n_ranks:
            first = "--rank-gpu-id" if options.rank_gpu_id else next(iter(options.ratios))
            raise _Unplaceable(
                f"{flag} has {len(weights)} entries and {first} has {n_ranks}, but each takes one for each rank."
            )
    if options.rank_layer_ratio and n_ranks > problem.target.n_layers:
        raise _Unplaceable(f"--rank-layer-ratio asks for {n_ranks} stages of {problem.target.n_layers} layers.")

    ratio = options.ratios.get("--rank-tp-ratio") or options.rank_layer_ratio
    chosen: tuple[Card | None, ...] = (None,) * n_ranks
    if problem.device == "cuda":
        chosen = own = _rank_cards(cards, options)
        if ratio is None:
            return choose(problem, own, fixed=bool(options.n_ranks or options.rank_kv_ratio))
    if n_ranks == 1:
        return Choice(fit(problem, Split(chosen, (1,))), [])
    pipeline_parallel = bool(options.rank_layer_ratio)
    split = Split(chosen, ratio or (1,) * n_ranks, pipeline_parallel, options.rank_vocab_ratio, options.rank_kv_ratio)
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
        raise _Unplaceable(
            f"{next(iter(options.ratios))} has {options.n_ranks} entries for {len(cards)} "
            f"card{'s' * (len(cards) > 1)}; a repeat in --rank-gpu-id puts several ranks on one."
        )
    return tuple(cards[: options.n_ranks or (MAX_RANKS if options.rank_kv_ratio else None)])


def _fits(problem: Problem, candidate: Fit) -> bool:
    return candidate.room_tokens >= problem.least_tokens


def _shortage(problem: Problem, failed: Fit) -> str:
    card = failed.tightest
    where = f"card {card.index} ({card.name})" if card else "the host"
    if failed.spare_bytes >= 0:
        return f"There is room for {failed.room_tokens:,} tokens of KV, not {problem.least_tokens:,}: {where} is full."
    free = card.free_bytes if card else problem.host_bytes
    weights = sum(rank.budget.weights for rank in failed.ranks if rank.card == card)
    return (
        f"The model does not fit: {where} has {free / GIB:.1f} GiB{' free' if card else ''}, and needs "
        f"{(free - failed.spare_bytes) / GIB:.1f} GiB before any context, {weights / GIB:.1f} GiB of it for weights."
    )


def _other_split(problems: Sequence[Problem], cards: Sequence[Card]) -> str | None:
    """What would have been chosen, had the user left the ranks alone."""
    options = problems[0].options
    if problems[0].device == "cpu" or not (options.n_ranks or options.rank_kv_ratio):
        return None
    options = replace(options, rank_gpu_id=None, rank_tp_ratio=None, rank_layer_ratio=None)
    options = replace(options, rank_vocab_ratio=None, rank_kv_ratio=None)
    for problem in problems:
        other = choose(replace(problem, options=options), tuple(cards), fixed=False).fit
        if _fits(problem, other):
            return f"This would fit: {other.split.flags()}"
    return None


def _remedy(problem: Problem, failed: Fit) -> str:
    options = problem.options
    if problem.asked_tokens and failed.room_tokens:
        flag = "--max-total-tokens" if options.max_total_tokens else "--context-length"
        bits = KV_FORMATS[options.kv_cache_dtype].bits
        smaller = " or ".join(name for name, kv_format in KV_FORMATS.items() if kv_format.bits < bits)
        return f"Lower {flag}, or pass --kv-cache-dtype {smaller}." if smaller else f"Lower {flag}."
    if options.max_running_requests or options.rank_auto_reserve_mib:
        return "Lower --max-running-requests or --rank-auto-reserve-mib, or use a smaller model."
    if problem.device == "cpu":
        return "The CPU holds weights as fp32, whatever the file's type: use a smaller model, or a GPU."
    return f"Use a quantization smaller than this {file_bytes(problem.groups) / GIB:.1f} GiB one, or free GPU memory."
