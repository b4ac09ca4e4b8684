"""Data parallelism: deals the cards and the RAM out to `--dp-size` replicas, and plans each on its own."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning import figures
from htserve.planning.cards import pick_card
from htserve.planning.host import total_host_bytes
from htserve.planning.options import MAX_REPLICAS, Options
from htserve.planning.plan import Card, Plan
from htserve.planning.room import Room

LEAST_GAIN = 1.15  # that replicas must promise before `plan` speaks of them

Planner = Callable[[Room, Options], Plan]


def plan_replicas(room: Room, options: Options, plan: Planner) -> list[Plan]:
    """All get the shortest context of any, so that a request can go to whichever is free."""
    options.check()
    n_replicas = options.n_replicas
    if n_replicas == 1:
        return [plan(room, options)]
    ram_bytes = (room.ram_bytes - figures.FRONT_RAM_BYTES) / n_replicas + figures.FRONT_RAM_BYTES
    host_bytes = (room.host_bytes or total_host_bytes()) // n_replicas
    n_cores = room.n_cores and max(1, room.n_cores // n_replicas)
    plans = []
    hands = _deal(() if options.device == "cpu" else room.cards, options)
    for index, (cards, own) in enumerate(zip(hands, options.replicas, strict=True)):
        try:
            plans.append(replace(plan(Room(cards, ram_bytes, host_bytes, n_cores), own), n_replicas=n_replicas))
        except UserError as error:
            raise UserError(f"Replica {index} of {n_replicas}: {error}") from None
    context_length = min(each.context_length for each in plans)
    return _with_own_keys([_shortened(each, context_length) for each in plans])


def replica_advice(room: Room, options: Options, chosen: Plan, plan: Planner) -> str | None:
    """If replicas would serve many clients better than `chosen`, with all weights on the cards and enough context."""
    if not chosen.estimate or options.dp_size > 1 or options.fixes_split:
        return None
    rivals = []
    for n_replicas in range(2, min(len(room.cards), MAX_REPLICAS) + 1):
        try:
            plans = plan_replicas(room, replace(options, dp_size=n_replicas, cpu_offload_gb=0), plan)
        except UserError:
            continue
        if plans[0].context_length >= min(chosen.context_length, figures.USEFUL_CONTEXT):
            rivals.append(plans)
    best = max(rivals, key=_turns_per_second, default=None)
    if not best or (gain := _turns_per_second(best) / _turns_per_second([chosen])) < LEAST_GAIN:
        return None
    return (
        f"For many clients at once, --dp-size {len(best)} would serve an estimated {gain:.1f} times as many turns, "
        f"with {best[0].context_length:,} tokens of context."
    )


def _turns_per_second(plans: Sequence[Plan]) -> float:
    """With full batches, whose decode steps are taken to cost no more than one request's. That flatters a split."""
    speeds = ((plan.estimate.prefill, plan.estimate.decode * plan.max_running) for plan in plans if plan.estimate)
    return sum(
        1 / (figures.TURN_PROMPT_TOKENS / prefill + figures.TURN_REPLY_TOKENS / decode) for prefill, decode in speeds
    )


def _deal(cards: Sequence[Card], options: Options) -> list[Sequence[Card]]:
    """The cards that each replica may choose from."""
    n_replicas = options.dp_size
    if not cards:
        return [()] * n_replicas
    if options.rank_gpu_id:
        runs = [replica.rank_gpu_id or () for replica in options.replicas]
        n_ranks = Counter(pick_card(cards, name) for run in runs for name in run)
        return [[_share(card, run, cards, n_ranks[card]) for card in cards] for run in runs]
    n_each = options.n_ranks or 1
    if len(cards) < n_replicas * n_each:
        raise UserError(
            f"--dp-size {n_replicas} needs {n_replicas * n_each} cards, and there {'are' if len(cards) > 1 else 'is'} "
            f"{len(cards)}. A repeat in --rank-gpu-id puts several replicas on one."
        )
    if options.n_ranks:  # a ratio takes the cards in their order
        return [cards[index * n_each : (index + 1) * n_each] for index in range(n_replicas)]
    hands: list[list[Card]] = [[] for _ in range(n_replicas)]
    for card in sorted(cards, key=lambda card: -card.total_bytes):  # not by free memory, or snapshots would miss
        min(hands, key=lambda hand: sum(held.total_bytes for held in hand)).append(card)
    return [sorted(hand, key=lambda card: card.index) for hand in hands]


def _share(card: Card, run: Sequence[str], cards: Sequence[Card], n_ranks: int) -> Card:
    """Replicas on one card share its memory by their ranks there."""
    n_own = sum(pick_card(cards, name) == card for name in run)
    n_usable = (card.free_bytes - card.headroom_bytes) * n_own // max(n_ranks, 1)
    return replace(card, free_bytes=card.headroom_bytes + n_usable) if n_ranks else card


def _shortened(plan: Plan, context_length: int) -> Plan:
    if plan.context_length == context_length:
        return plan
    reason = f"Another replica limits the context to {context_length:,} of {plan.context_length:,} tokens."
    return replace(plan, context_length=context_length, reasons=(*plan.reasons, reason))


def _with_own_keys(plans: Sequence[Plan]) -> list[Plan]:
    """Numbers the ranks of one card, or of the CPU, through all replicas. So no two replicas share a snapshot."""
    n_before: Counter[str] = Counter()
    keyed = []
    for plan in plans:
        ranks = []
        for rank in plan.ranks:
            place = rank.card.uuid if rank.card else "cpu"
            ranks.append(replace(rank, key=f"{place}-{n_before[place]}" if n_before[place] else rank.key))
            n_before[place] += 1
        keyed.append(replace(plan, ranks=tuple(ranks)))
    return keyed
