"""Says why a model does not fit, with the figures, and what would."""

import bisect
import math

from htserve.planning.figures import GIB, server_ram_bytes
from htserve.planning.pools import Fit, most_room
from htserve.planning.problem import Problem
from htserve.planning.splits import Split
from htserve.specs.caches import KV_FORMATS
from htserve.specs.tensors import file_bytes


def shortage(problem: Problem, failed: Fit) -> str:
    card = failed.tightest
    where = f"card {card.index} ({card.name})" if card else "the host"
    if failed.spare_bytes >= 0:
        return f"There is room for {failed.room_tokens:,} tokens of KV, not {problem.least_tokens:,}: {where} is full."
    free = problem.usable_bytes(card)
    kept_back = " beside the desktop's share" if card and problem.headroom_bytes(card) else ""
    weights = sum(rank.budget.weights for rank in failed.ranks if rank.card == card)
    return (
        f"The model does not fit: {where} has {free / GIB:.1f} GiB{' free' if card else ''}{kept_back}, and needs "
        f"{(free - failed.spare_bytes) / GIB:.1f} GiB before any context, {weights / GIB:.1f} GiB of it for weights."
    )


def remedy(problem: Problem, failed: Fit) -> str:
    options = problem.options
    if problem.asked_tokens and failed.room_tokens:
        flag = _size_flag(problem)
        bits = KV_FORMATS[options.kv_cache_dtype].bits
        smaller = " or ".join(name for name, kv_format in KV_FORMATS.items() if kv_format.bits < bits)
        return f"Lower {flag}, or pass --kv-cache-dtype {smaller}." if smaller else f"Lower {flag}."
    if options.max_running_requests or options.rank_auto_reserve_mib:
        return "Lower --max-running-requests or --rank-auto-reserve-mib, or use a smaller model."
    if failed.tightest and problem.headroom_bytes(failed.tightest):
        return "Use a smaller quantization, or take the desktop's share with --rank-auto-reserve-mib 1000."
    if problem.spills != "nothing":
        return "The other weights would be in RAM already. Free GPU memory, or use a smaller model."
    otherwise = "a smaller model" if problem.device == "cpu" else "free GPU memory"
    return f"Use a quantization smaller than this {file_bytes(problem.groups) / GIB:.1f} GiB one, or {otherwise}."


def forbidden_offload(problem: Problem) -> str:
    """For a plan that offload would save."""
    return f"It would fit with some weights in RAM, which {problem.options.against_offload} rules out."


def ram_shortage(problem: Problem, failed: Fit) -> str:
    """For a plan that more RAM would save."""
    n_ranks, file = len(failed.ranks), file_bytes(problem.groups) / GIB
    pinnable = problem.pinnable_bytes(n_ranks) / GIB
    needed = _least_offload_gib(problem, failed.split, problem.least_tokens)
    if pinnable == problem.options.cpu_offload_gb:
        limit, advice = f"--cpu-offload-gb allows {pinnable:g}", "Raise it"
    else:
        processes = server_ram_bytes(n_ranks) / GIB
        limit = f"{problem.ram_bytes / GIB:.1f} GiB are available, of which the server itself needs {processes:.1f}"
        advice = "Free some RAM or raise the container's limit"
    if problem.asked_tokens:
        advice += f", lower {_size_flag(problem)}"
    return (
        f"The model does not fit: beside the cards, about {needed:.1f} GiB of its weights need RAM, and {limit}. "
        f"{advice}, or use a file of at most {max(file - needed + pinnable, 0):.1f} GiB; this one has {file:.1f}."
    )


def ram_advice(problem: Problem, split: Split) -> list[str]:
    """For a plan that fits, but whose context falls short for lack of RAM."""
    tokens = problem.spill_tokens
    if not most_room(problem, split) < tokens <= most_room(problem.with_ample_ram(), split):
        return []
    more = _least_offload_gib(problem, split, tokens) - problem.pinnable_bytes(len(split.cards)) / GIB
    return [f"About {math.ceil(10 * more) / 10} GiB more RAM for weights would give {tokens:,} tokens."]


def _least_offload_gib(problem: Problem, split: Split, n_tokens: int) -> float:
    """Found by trying, since the buffers on the card and the size of a layer both add to what is lacking."""

    def suffices(n_tenths: int) -> bool:
        return most_room(problem.with_ample_ram(n_tenths / 10), split) >= n_tokens

    return bisect.bisect_left(range(math.ceil(10 * file_bytes(problem.groups) / GIB)), True, key=suffices) / 10


def _size_flag(problem: Problem) -> str:
    return "--max-total-tokens" if problem.options.max_total_tokens else "--context-length"
