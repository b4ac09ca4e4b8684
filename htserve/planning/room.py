"""The cards and the RAM that a server has for its models, and what a plan takes of them."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.planning.cpu_stage import could_use_cpu, streamed_matrices
from htserve.planning.figures import FRONT_RAM_BYTES, MIB, RANK_RAM_BYTES, STANDBY_RAM_BYTES
from htserve.planning.link import with_measured_link
from htserve.planning.options import Options
from htserve.planning.plan import Card, Plan, Sharing
from htserve.planning.planner import make_plan
from htserve.planning.processor import measured_processor

RAM = "RAM"
SLEEPER_BYTES = 1536 * MIB  # what a plan leaves of a card, for another model's CUDA context, graphs and tables
LEAST_CONTEXT_SHARE, LEAST_SPEED_SHARE = 0.5, 0.95  # that it must keep for that
REPACKING_BYTES = 64 * MIB  # of a card, while weights load

Bytes = Mapping[str, int]  # by pool: each card's UUID, and RAM


class Footprint(NamedTuple):
    """What a model holds. A parked one holds nothing."""

    running: Bytes
    asleep: Bytes
    preloaded: Bytes  # asleep, but with its weights


@dataclasses.dataclass(frozen=True)
class Room:
    """As they were free with no model loaded. So a model's plan does not depend on which others happen to run."""

    cards: Sequence[Card]
    ram_bytes: float
    host_bytes: int | None = None  # for ranks on the CPU; None is all that the machine has
    n_cores: int | None = None  # for a CPU stage; None weighs none

    @property
    def capacity(self) -> Bytes:
        cards = {card.uuid: card.free_bytes - card.headroom_bytes for card in self.cards}
        return cards | {RAM: int(self.ram_bytes) - FRONT_RAM_BYTES}

    def beside_a_standby(self) -> "Room":
        """What is left when a process waits for each card: see standby.py."""
        n_bytes = STANDBY_RAM_BYTES * max(1, len(self.cards))
        return dataclasses.replace(self, ram_bytes=self.ram_bytes - n_bytes)

    def plan(self, checkpoint: Checkpoint, options: Options, parked: Sequence[Sharing] = ()) -> Plan:
        """For a model that has all of it.

        A link is measured only if weights or sums would cross it, and the CPU only if it might take those weights over.
        """
        cards = () if options.device == "cpu" else self.cards
        plan = make_plan(checkpoint, cards, options, parked, self.host_bytes, self.ram_bytes)
        if plan.leans_on_links:
            cards = [*map(with_measured_link, cards)]
            plan = make_plan(checkpoint, cards, options, parked, ram_bytes=self.ram_bytes)
        if self.n_cores and could_use_cpu(plan.target, plan.ranks, options):
            types = {part.type for parts in streamed_matrices(plan.ranks) for part in parts}
            processor = measured_processor(self.n_cores, len(plan.ranks), types)
            if not processor.paces and not plan.cpu_stages:
                return replace(plan, reasons=(*plan.reasons, "Not a CPU stage: the CPU could not be measured."))
            plan = make_plan(checkpoint, cards, options, parked, ram_bytes=self.ram_bytes, processor=processor)
        return plan

    def plan_beside_a_sleeper(self, checkpoint: Checkpoint, options: Options, parked: Sequence[Sharing] = ()) -> Plan:
        """A cache of KV or of experts fills the card, where no other model could then sleep. So it yields a little."""
        whole = self.plan(checkpoint, options, parked)
        if not whole.estimate:  # on the CPU
            return whole
        cards = [replace(card, free_bytes=max(0, card.free_bytes - SLEEPER_BYTES)) for card in self.cards]
        with suppress(UserError):
            lean = dataclasses.replace(self, cards=cards).plan(checkpoint, options, parked)
            is_alike = lean.offloads == whole.offloads and lean.drafter == whole.drafter
            is_as_fast = lean.estimate and lean.estimate.decode >= LEAST_SPEED_SHARE * whole.estimate.decode
            if is_alike and is_as_fast and lean.context_length >= LEAST_CONTEXT_SHARE * whole.context_length:
                return lean
        return whole


def footprint(*replicas: Plan) -> Footprint:
    """A sleeping rank keeps its process and its pinned weights, and its cache is counted in RAM as if it were full."""
    running: Counter[str] = Counter()
    asleep: Counter[str] = Counter()
    weights: Counter[str] = Counter()
    for rank in (rank for plan in replicas for rank in plan.ranks):
        budget, pool = rank.budget, rank.card.uuid if rank.card else RAM
        running[pool] += budget.total
        asleep[pool] += budget.reserve + budget.graphs + budget.tables
        asleep[RAM] += budget.kv + budget.states
        weights[pool] += budget.weights
        if rank.card:
            weights[pool] += REPACKING_BYTES
            running[RAM] += RANK_RAM_BYTES + rank.offload.host_bytes
            asleep[RAM] += RANK_RAM_BYTES + rank.offload.host_bytes
    return Footprint(running, asleep, asleep + weights)
