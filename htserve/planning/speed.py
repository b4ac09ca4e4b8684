"""The cost model: decoding reads the weights, prefill multiplies by them, and a tensor split waits for its sums."""

import math
from collections import defaultdict
from collections.abc import Callable

from htserve.planning import figures
from htserve.planning.plan import Card, Offload, PrefillCost, Speed
from htserve.planning.pools import Fit
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, partition
from htserve.specs.tensors import file_bytes


def estimate(problem: Problem, split: Split) -> Speed:
    """With all weights on the cards."""
    target, n_ranks = problem.target, len(split.cards)
    # For each group: the seconds in which each card reads its part of one byte. Co-located ranks take turns.
    paces: dict[int, dict[Card, float]] = defaultdict(lambda: defaultdict(float))
    for card, assignment in zip(split.cards, partition(problem.groups, split, target.n_layers), strict=True):
        assert card is not None
        for group, units in assignment:
            paces[id(group)][card] += len(units) / group.n_units / card.bandwidth

    decode = 0.0
    stage_prefill: dict[Card, float] = defaultdict(float)
    for group in problem.groups:
        if group.kind == "embedding" or group.model != "target":
            continue
        card, pace = max(paces[id(group)].items(), key=lambda item: item[1])
        pace *= group.active_share
        uneven = group.active_share < 1 and n_ranks > 1 and not split.pipeline_parallel
        decode += file_bytes([group]) * pace / figures.BANDWIDTH_REACHED * (figures.EXPERT_IMBALANCE if uneven else 1)
        if group.operator:
            n_weights = sum(math.prod(tensor.shape) for tensor in group.tensors.values())
            stage_prefill[card] += 2 * n_weights * pace / figures.FLOPS_PER_BYTE
            decode += figures.SUBLAYER_SECONDS

    prefill = sum(stage_prefill.values())
    if split.pipeline_parallel:
        prefill = min(prefill, max(stage_prefill.values()) * (1 + figures.STAGE_IDLE * (n_ranks - 1)))
        n_exchanges, wait = n_ranks, figures.EXCHANGE_SECONDS
    else:
        n_attention = sum(bool(cache.kv_heads) for cache in problem.caches) - bool(problem.models.draft)
        n_exchanges = 2 * target.n_layers + (2 * n_attention if split.kv_ratio else 0)
        wait = figures.EXCHANGE_SECONDS * (n_ranks - 1)
    exchanged_bytes = 2 * target.n_embd * 2 * (n_ranks - 1) / n_ranks  # fp16, around a ring twice
    decode += n_exchanges * wait
    prefill += n_exchanges * exchanged_bytes / figures.LINK_BYTES_PER_SECOND
    return Speed(decode=1 / decode, prefill=1 / prefill)


def estimate_fitted(problem: Problem, fitted: Fit) -> Speed:
    """With what it offloads. A step waits for the experts that it misses, and every other copy hides the arithmetic."""
    resident = estimate(problem, fitted.split)
    over_ranks = sum if fitted.split.pipeline_parallel else max

    def link_seconds(n_bytes: Callable[[Offload], float]) -> float:
        return over_ranks([n_bytes(rank.offload) / rank.card.link for rank in fitted.ranks if rank.card])

    decode = max(1 / resident.decode, link_seconds(lambda offload: offload.streaming.host_bytes))
    decode += link_seconds(lambda offload: offload.expert_cache.token_bytes)
    pass_tokens = min(fitted.chunk_tokens * problem.pass_chunks, figures.ESTIMATED_PROMPT_TOKENS)
    prefill = max(1 / resident.prefill, link_seconds(lambda offload: offload.pass_bytes) / pass_tokens)
    return Speed(decode=1 / decode, prefill=1 / prefill)


def prefill_cost(problem: Problem, split: Split) -> PrefillCost:
    """Leaves measured links out, so that the same flags on the same cards always cut a prompt alike."""
    pair_seconds: dict[Card, float] = defaultdict(float)
    for card, assignment in zip(split.cards, partition(problem.groups, split, problem.target.n_layers), strict=True):
        assert card is not None
        flops = sum(group.operator.pair_flops(units) for group, units in assignment if group.operator)
        pair_seconds[card] += flops / (card.bandwidth * figures.FLOPS_PER_BYTE)
    n_stages = len(split.cards) if split.pipeline_parallel else 1  # a chunk goes through all of them in turn
    return PrefillCost(n_stages / estimate(problem, split).prefill, n_stages * max(pair_seconds.values()))


def turn_seconds(speed: Speed) -> float:
    return figures.TURN_PROMPT_TOKENS / speed.prefill + figures.TURN_REPLY_TOKENS / speed.decode
