"""Says why a model does not fit, with the figures, and what would."""

from htserve.planning.figures import GIB
from htserve.planning.pools import Fit
from htserve.planning.problem import Problem
from htserve.specs.caches import KV_FORMATS
from htserve.specs.tensors import file_bytes


def shortage(problem: Problem, failed: Fit) -> str:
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


def remedy(problem: Problem, failed: Fit) -> str:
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


def ram_shortage(problem: Problem, failed: Fit) -> str:
    """For a plan that more RAM would save."""
    n_ranks, file = len(failed.ranks), file_bytes(problem.groups)
    pinnable, pinned = problem.pinnable_bytes(n_ranks), sum(rank.offload.host_bytes for rank in failed.ranks)
    share = sum(rank.layout.n_bytes for rank in failed.ranks if rank.card == failed.tightest) / file
    lacking = problem.cache_bytes(problem.least_tokens, 0) - failed.spare_bytes / min(share, 1)
    allowed = problem.options.cpu_offload_gb
    if isinstance(allowed, int | float) and pinnable == allowed * GIB:
        limit, advice = f"--cpu-offload-gb allows {allowed:g}", "Raise it"
    else:
        limit = f"{problem.ram_bytes / GIB:.1f} GiB are available, which leaves {pinnable / GIB:.1f} beside the server"
        advice = "Free some RAM or raise the container's limit"
    return (
        f"The model does not fit: beside the cards, about {(pinned + lacking) / GIB:.1f} GiB of its weights need RAM, "
        f"and {limit}. {advice}, or use a file of at most {max(file - lacking, 0) / GIB:.1f} GiB; "
        f"this one has {file / GIB:.1f}."
    )
