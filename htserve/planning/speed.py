"""The cost model: decoding reads the weights, prefill multiplies by them, and a tensor split waits for its sums."""

import math
from collections import defaultdict

from htserve.planning import figures
from htserve.planning.plan import Card, Speed
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, partition
from htserve.specs.tensors import file_bytes


def estimate(problem: Problem, split: Split) -> Speed:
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


def turn_seconds(speed: Speed) -> float:
    return figures.TURN_PROMPT_TOKENS / speed.prefill + figures.TURN_REPLY_TOKENS / speed.decode
