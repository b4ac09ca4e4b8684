"""One plan over the cards of several hosts. Only pipeline stages cross between them."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.planning.figures import GIB
from htserve.planning.options import WITH_CPU, Options
from htserve.planning.plan import Card, Plan, Sharing
from htserve.planning.planner import make_plan


class Host(Struct, frozen=True):
    cards: list[Card]
    ram_bytes: int  # that is free
    total_ram_bytes: int

    @property
    def uuids(self) -> list[str]:
        return [card.uuid for card in self.cards]

    def __str__(self) -> str:
        return ", ".join(f"{card.name} ({card.uuid})" for card in self.cards) or "its CPU"


def plan_hosts(checkpoint: Checkpoint, hosts: Sequence[Host], options: Options, parked: Sequence[Sharing] = ()) -> Plan:
    """Cards are numbered through the hosts in their order. Unless the flags say otherwise, each is a stage."""
    if options.device == WITH_CPU:
        raise UserError(f"--device {WITH_CPU} is for one host, since only node 0 plans. Leave it out with --nnodes.")
    placed = [(node, card) for node, host in enumerate(hosts) for card in host.cards]
    cards = [replace(card, index=index, node=node) for index, (node, card) in enumerate(placed)]
    if cards and (bare := [node for node, host in enumerate(hosts) if not host.cards]):
        raise UserError(f"Node {bare[0]} has no card, and others do. Leave it out, or give all nodes --device cpu.")
    if (options.ratios or options.rank_kv_ratio) and len(options.rank_layer_ratio or ()) < len(hosts):
        raise UserError(f"Only stages cross hosts, so --rank-layer-ratio needs at least {len(hosts)} entries.")
    if not cards and not options.rank_layer_ratio:
        options = replace(options, rank_layer_ratio=(1,) * len(hosts))
    elif not options.n_ranks:
        options = replace(options, rank_gpu_id=tuple(str(card.index) for card in cards))

    total_ram_bytes, least_ram_bytes = sum(it.total_ram_bytes for it in hosts), min(it.ram_bytes for it in hosts)
    plan = make_plan(checkpoint, cards, options, parked, total_ram_bytes, least_ram_bytes)
    stages = plan.stages
    nodes = [
        rank.card.node if rank.card else index * len(hosts) // len(stages)
        for index, stage in enumerate(stages)
        for rank in plan.ranks[stage.start : stage.stop]
    ]
    _check_order(nodes, stages, len(hosts))
    ranks = tuple(replace(rank, node=node) for rank, node in zip(plan.ranks, nodes, strict=True))
    plan = replace(plan, ranks=ranks, reasons=(*plan.reasons, *["The estimate leaves out the network."] * bool(cards)))
    _check_ram(plan, hosts)
    return plan


def _check_order(nodes: list[int], stages: Sequence[range], n_nodes: int) -> None:
    for index, stage in enumerate(stages):
        if len(spanned := {nodes[rank] for rank in stage}) > 1:
            raise UserError(
                f"Stage {index} would have cards of nodes {min(spanned)} and {max(spanned)}, but only stages cross "
                "hosts. Give each stage cards of one node, as in --rank-tp-ratio 1/1,1."
            )
    if nodes != sorted(nodes) or len(set(nodes)) < n_nodes:
        raise UserError(
            f"The ranks would be on nodes {','.join(map(str, nodes))}. Give --rank-gpu-id cards of all {n_nodes} "
            "nodes, in the nodes' order."
        )


def _check_ram(plan: Plan, hosts: Sequence[Host]) -> None:
    """Ranks on CPUs were planned within the RAM of all hosts together."""
    needed: Counter[int] = Counter()
    for rank in plan.ranks:
        needed[rank.node] += 0 if rank.card else rank.budget.total
    for node, host in enumerate(hosts):
        if needed[node] > host.total_ram_bytes:
            raise UserError(
                f"Node {node} would need {needed[node] / GIB:.1f} GiB of RAM, and has "
                f"{host.total_ram_bytes / GIB:.1f}. Give it fewer layers with --rank-layer-ratio."
            )
