"""What `/status` says."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from htserve import __version__
from htserve.engine import Engine, State
from htserve.engine.replica import Replica
from htserve.hibernate.store import Parked, Store
from htserve.messages import Fetched, total
from htserve.planning.plan import Budget
from htserve.server.gauges import Gauges, read_gauges
from htserve.server.meter import Tokens
from htserve.server.models import ModelState, state_of
from htserve.server.service import Service


class LoadingStatus(Struct):
    """Of the rank that is furthest behind."""

    stage: str
    fraction: float


class RankStatus(Struct):
    index: int  # through all replicas
    replica: int
    node: int
    name: str
    uuid: str  # the card's, or "cpu-N"
    pid: int | None  # None between two sets of ranks, and on another node
    weight_bytes: int
    host_bytes: int  # of them, in pinned RAM
    card_bytes: int | None
    budget: Budget
    gauges: Gauges | None  # of its card


class SpeculationStatus(Struct):
    algorithm: str
    drafted: int
    accepted: int


class LoadStatus(Struct):
    running: int
    waiting: int
    paused: int
    busy_seconds: float
    stalled_seconds: float


class KvStatus(Struct):
    total_tokens: int
    used_tokens: int
    cached_tokens: int


class ReplicaStatus(Struct):
    state: Literal[State, "failed"]
    fault: str | None  # why it has been given up, or would fail to wake
    running: int
    waiting: int
    kv: KvStatus


class OffloadStatus(Struct):
    hit_rate: float | None  # of the expert cache in decoding, once it has been asked
    fetched_bytes: int


class Status(Struct):
    version: str
    model: str
    state: ModelState
    loading: LoadingStatus | None
    boot: Literal["cold", "restored"] | None
    context_length: int
    max_running_requests: int
    replicas: list[ReplicaStatus]
    ranks: list[RankStatus]
    speculation: SpeculationStatus
    load: LoadStatus
    kv: KvStatus
    offload: OffloadStatus | None
    tokens: Tokens
    saturated_values: int  # clipped to fit a matmul's fp16 input
    parked: list[Parked]  # the snapshots in --hibernate-dir, newest first


def loading_status(engine: Engine) -> LoadingStatus | None:
    if engine.state != "loading":
        return None
    loading = [replica for replica in engine.replicas if replica.condition == "loading"] or engine.replicas
    if awaited := loading[0].supervisor.awaited:
        return LoadingStatus(f"waiting for {awaited}", 0.0)
    reports = [report for replica in loading for report in replica.readings.loading.values()]
    if len(reports) < sum(len(replica.plan.ranks) for replica in loading):
        return LoadingStatus("starting", 0.0)
    last = min(reports, key=lambda report: report.fraction)
    return LoadingStatus(last.stage, last.fraction)


async def status_of(service: Service, n_queued: int) -> Status:
    engine, plan = service.engine, service.engine.plan
    parked = await asyncio.to_thread(Store(engine.hibernate_dir).parked) if engine.hibernate_dir else []
    uuids = {uuid for each in engine.plans for uuid in each.sharing.uuids}
    gauges = {uuid: await asyncio.to_thread(read_gauges, uuid) for uuid in uuids}
    replicas = [await _replica_status(replica) for replica in engine.replicas]
    load = engine.load
    return Status(
        version=__version__,
        model=service.model,
        state=state_of(engine),
        loading=loading_status(engine),
        boot=engine.boot,
        context_length=plan.context_length,
        max_running_requests=engine.max_running,
        replicas=replicas,
        ranks=list(_rank_statuses(engine, gauges)),
        speculation=SpeculationStatus(plan.drafter, load.drafted, load.accepted),
        load=LoadStatus(load.running, load.waiting + n_queued, load.preempted, load.busy_seconds, load.stalled_seconds),
        kv=total(replica.kv for replica in replicas),
        offload=_offload_status(engine.fetched) if any(each.offloads for each in engine.plans) else None,
        tokens=service.meter.tokens,
        saturated_values=engine.n_saturated,
        parked=parked,
    )


def _offload_status(fetched: Fetched) -> OffloadStatus:
    return OffloadStatus(1 - fetched.n_missed / fetched.n_chosen if fetched.n_chosen else None, fetched.n_bytes)


async def _replica_status(replica: Replica) -> ReplicaStatus:
    fault, load = replica.supervisor.end or await replica.fault(), replica.load
    kv = KvStatus(*(n * replica.plan.page_tokens for n in (replica.n_pages, load.used_pages, load.cached_pages)))
    return ReplicaStatus(replica.condition, fault, load.running, load.waiting, kv)


def _rank_statuses(engine: Engine, gauges: dict[str, Gauges]) -> Iterator[RankStatus]:
    indices = itertools.count()
    for number, replica in enumerate(engine.replicas):
        for rank, pid in itertools.zip_longest(replica.plan.ranks, replica.pids):
            card = rank.card
            yield RankStatus(
                index=next(indices),
                replica=number,
                node=rank.node,
                name=card.name if card else "CPU",
                uuid=card.uuid if card else rank.key,
                pid=pid,
                weight_bytes=rank.layout.n_bytes,
                host_bytes=rank.offload.host_bytes,
                card_bytes=card.total_bytes if card else None,
                budget=rank.budget,
                gauges=gauges[card.uuid] if card else None,
            )
