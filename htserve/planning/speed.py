"""The cost model: decoding reads the weights, prefill multiplies by them, and a split waits for its slowest link."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from htserve.planning import figures
from htserve.planning.offload import Offload
from htserve.planning.plan import FOURTH_REVISION, REVISION, SECOND_REVISION, Card, PrefillCost, RankPlan, Speed
from htserve.planning.pools import Fit
from htserve.planning.problem import Problem
from htserve.planning.splits import Split, partition, shares
from htserve.specs.tensors import file_bytes


class Arithmetic(NamedTuple):
    """The seconds that the cards would take if their links cost nothing."""

    step: float
    prefill_token: float


class ValueBytes(NamedTuple):
    """What is sent for a value: by the exchange in decoding, with its share of the epochs, and by NCCL in prefill."""

    decode: float
    prefill: float


class LinkLoad(NamedTuple):
    """What crosses each card's link in a pass. Every message is rows of the residual stream's width."""

    latency: float  # of a decode step
    decode_row_bytes: float
    prefill_row_bytes: float
    draft_share: float  # a draft's messages, over those of a plain step


def estimate(problem: Problem, fitted: Fit) -> Speed:
    costs = _Costs(problem, fitted.split, fitted, _as_sent(problem))
    return Speed(decode=1 / costs.decode_token(depth=0), prefill=1 / costs.prefill_token())


def turn_seconds(problem: Problem, split: Split, fitted: Fit | None = None) -> float:
    """At the depth of drafts that pays best. Unless it is `fitted`, all weights are taken to be on the cards."""
    costs = _Costs(problem, split, fitted, problem.revision)
    decode = min(map(costs.decode_token, problem.drafting.depths))
    return figures.TURN_PROMPT_TOKENS * costs.prefill_token() + figures.TURN_REPLY_TOKENS * decode


def prefill_cost(problem: Problem, split: Split) -> PrefillCost:
    """Leaves measured links out, so that the same flags on the same cards always cut a prompt alike."""
    pair_seconds: dict[Card, float] = defaultdict(float)
    for card, assignment in zip(split.cards, partition(problem.groups, split, problem.target.n_layers), strict=True):
        assert card is not None
        flops = sum(group.operator.pair_flops(units) for group, units in assignment if group.operator)
        pair_seconds[card] += flops / (card.bandwidth * figures.FLOPS_PER_BYTE)
    n_stages = len(split.stages)  # a chunk goes through all of them in turn
    token_bytes = _link_load(problem, split, _as_sent(problem)).prefill_row_bytes
    sending = token_bytes / _slowest_link(split, lambda card: card.nominal_link)
    n_chunks = len(split.cards) if split.dp_attention else 1  # that the experts may take at once
    token_seconds = n_stages * n_chunks * (_arithmetic(problem, split).prefill_token + sending)
    return PrefillCost(token_seconds, n_stages * max(pair_seconds.values()), token_bytes)


class _Costs:
    """Seconds for a token. A step waits for the experts that it misses, and any other copy hides the arithmetic."""

    def __init__(self, problem: Problem, split: Split, fitted: Fit | None, revision: int) -> None:
        self._problem, self._split = problem, split
        self._arithmetic, self._link_load = _arithmetic(problem, split), _link_load(problem, split, revision)
        self._link = _slowest_link(split, lambda card: card.link)
        self._ranks: Sequence[RankPlan] = fitted.ranks if fitted else ()
        self._pass_tokens = figures.ESTIMATED_PROMPT_TOKENS
        if fitted:
            self._pass_tokens = min(self._pass_tokens, fitted.chunk_tokens * problem.pass_chunks)

    def decode_token(self, depth: int) -> float:
        """Verifying drafts reads the weights no more often, but sends a row for each."""
        n_drafted, link_load = depth if self._problem.models.draft else 0, self._link_load
        row_seconds = link_load.decode_row_bytes / self._link
        step = self._arithmetic.step + link_load.latency + (depth + 1) * row_seconds
        if on_cpu := sum(rank.offload.cpu_stage.seconds(depth + 1) for rank in self._ranks if rank.offload.cpu_stage):
            step += on_cpu - self._reading_staged() / figures.BANDWIDTH_REACHED  # the card waits meanwhile
        else:
            step = max(step, self._copying(lambda offload: offload.streaming.host_bytes))
        step += n_drafted * figures.DRAFT_SHARE * self._arithmetic.step
        step += n_drafted * link_load.draft_share * (link_load.latency + row_seconds)
        step += (depth + 1) * self._copying(lambda offload: offload.expert_cache.token_bytes)
        return step / sum(figures.DRAFT_ACCEPTANCE**position for position in range(n_drafted + 1))

    def prefill_token(self) -> float:
        resident = self._arithmetic.prefill_token + self._link_load.prefill_row_bytes / self._link
        retiling = self._reading_staged() / figures.RETILING_SHARE / self._pass_tokens
        return max(resident, self._copying(lambda offload: offload.pass_bytes) / self._pass_tokens) + retiling

    def _copying(self, n_bytes: Callable[[Offload], float]) -> float:
        return self._in_turn([n_bytes(rank.offload) / rank.card.link for rank in self._ranks if rank.card])

    def _reading_staged(self) -> float:
        """What the cards would take to read the CPU's weights from their own memory."""
        return self._in_turn([sum(map(len, it.layout.panel_runs)) / it.card.bandwidth for it in self._ranks if it.card])

    def _in_turn(self, seconds: Sequence[float]) -> float:
        """Of each rank."""
        return sum(max(seconds[stage.start : stage.stop], default=0.0) for stage in self._split.stages)


def _arithmetic(problem: Problem, split: Split) -> Arithmetic:
    n_stages = len(split.stages)
    # For each group: the seconds in which each card reads its part of one byte. Co-located ranks take turns.
    paces: dict[int, dict[Card, float]] = defaultdict(lambda: defaultdict(float))
    for card, assignment in zip(split.cards, partition(problem.groups, split, problem.target.n_layers), strict=True):
        assert card is not None
        for group, units in assignment:
            paces[id(group)][card] += len(units) / group.n_units / card.bandwidth

    step = 0.0
    stage_prefill: dict[frozenset[Card], float] = defaultdict(float)
    for group in problem.groups:
        if group.kind == "embedding" or group.model != "target":
            continue
        pace = max(paces[id(group)].values()) * group.active_share
        uneven = group.active_share < 1 and len(split.cards) > n_stages
        step += file_bytes([group]) * pace / figures.BANDWIDTH_REACHED * (figures.EXPERT_IMBALANCE if uneven else 1)
        if group.operator:
            n_weights = sum(math.prod(tensor.shape) for tensor in group.tensors.values())
            stage_prefill[frozenset(paces[id(group)])] += 2 * n_weights * pace / figures.FLOPS_PER_BYTE
            step += figures.SUBLAYER_SECONDS

    prefill = sum(stage_prefill.values())
    if split.pipeline_parallel:
        prefill = min(prefill, max(stage_prefill.values()) * (1 + figures.STAGE_IDLE * (n_stages - 1)))
    return Arithmetic(step, prefill)


def _link_load(problem: Problem, split: Split, revision: int) -> LinkLoad:
    n_stages, n_embd, (rounded, exact) = len(split.stages), problem.target.n_embd, _value_bytes(revision)
    n_attention = sum(cache.is_paged for cache in problem.caches[: 2 * problem.target.n_layers])
    n_rounded, n_exact = 2 * problem.target.n_layers, 2 * n_attention if split.kv_ratio else 0
    n_sums = n_rounded + n_exact
    value_bytes = ValueBytes(*((n_rounded * a + n_exact * b) / n_sums for a, b in zip(rounded, exact, strict=True)))
    if split.dp_attention:  # a block's experts take a gather and a sum, and in decoding every rank sends a row
        link_load = _summing(n_sums, len(split.cards), n_embd, exact)
        row_bytes = link_load.decode_row_bytes * (1 + len(split.cards)) / 2
        return link_load._replace(decode_row_bytes=row_bytes, draft_share=0)
    if n_stages == 1:
        return _summing(n_sums, len(split.cards), n_embd, value_bytes)
    # A stage writes its rows, and the next one reads them. Stages decode in turn, and prefill at once.
    pairs = zip(shares(split.ratio), split.stages, strict=True)
    within = [_summing(share * n_sums, len(stage), n_embd, value_bytes) for share, stage in pairs]
    return LinkLoad(
        latency=n_stages * figures.EXCHANGE_SECONDS + sum(stage.latency for stage in within),
        decode_row_bytes=(n_stages - 1) * 2 * n_embd * exact.decode + sum(stage.decode_row_bytes for stage in within),
        prefill_row_bytes=n_stages * n_embd * exact.prefill + max(stage.prefill_row_bytes for stage in within),
        draft_share=within[-1].draft_share * shares(split.ratio)[-1],
    )


def _value_bytes(revision: int) -> tuple[ValueBytes, ValueBytes]:
    """Of a sublayer's sum and of an exact message, as that revision ranked splits by them."""
    if revision <= SECOND_REVISION:
        return ValueBytes(8, 4), ValueBytes(8, 4)
    return ValueBytes(16 / 6, 4 if revision <= FOURTH_REVISION else 2), ValueBytes(16 / 3, 4)


def _as_sent(problem: Problem) -> int:
    """The revision whose bytes will really cross. Splits are ranked without this flag, so that it moves no snapshot."""
    return REVISION if problem.options.accumulation_dtype == "auto" else FOURTH_REVISION


def _summing(n_sums: float, n_ranks: int, n_embd: int, value_bytes: ValueBytes) -> LinkLoad:
    """In decoding, a rank writes its own part and at most reads all others'. Prefill goes around a ring twice."""
    if n_ranks == 1:
        return LinkLoad(0, 0, 0, 0)
    return LinkLoad(
        latency=n_sums * (n_ranks - 1) * figures.EXCHANGE_SECONDS,
        decode_row_bytes=n_sums * n_ranks * n_embd * value_bytes.decode,
        prefill_row_bytes=n_sums * n_embd * value_bytes.prefill * 2 * (n_ranks - 1) / n_ranks,
        draft_share=figures.DRAFT_EXCHANGES / n_sums,
    )


def _slowest_link(split: Split, link: Callable[[Card], float]) -> float:
    return min(link(card) / split.cards.count(card) for card in split.cards if card)
