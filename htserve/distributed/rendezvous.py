"""How the ranks find each other, and make sure that tensors really cross."""

import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from htserve.cuda import Gpu
from htserve.distributed.backend import BackendCommunicator
from htserve.distributed.cards import MAX_EAGER_EXCHANGE_BYTES, CardCommunicator
from htserve.distributed.communicator import Communicator
from htserve.distributed.exchange import DEADLINE_SECONDS, Exchange, SharedMemory, shared_bytes
from htserve.distributed.grid import Grid, Pipeline
from htserve.distributed.relayed_store import RelayedStore
from htserve.errors import UserError
from htserve.planning.nccl import nccl_environment
from htserve.planning.plan import Plan

HOST_DEADLINE = timedelta(hours=2)  # a peer may be reading a slow disk; it is the front that notices a death or a stall
NCCL_DEADLINE = timedelta(minutes=2)


def connect(
    plan: Plan,
    rank: int,
    folder: Path,
    gpu: Gpu | None,
    on_test: Callable[[], None] = lambda: None,
    relayed: RelayedStore | None = None,
) -> Grid:
    """Waits for every rank. `folder` is private to this set of processes. Ranks on several hosts meet in `relayed`.

    `on_test` is called once all have arrived and compiled, before the first message that may hang.
    """
    size = len(plan.ranks)
    if size == 1:
        return Grid(*[Communicator.solo()] * 3)
    os.environ.update(nccl_environment(False, plan.interface))  # whoever starts ranks on sockets has said so already
    cards = [other.card.uuid for other in plan.ranks if other.card]
    if len(set(cards)) < len(cards):
        os.environ["NCCL_HOSTID"] = f"htserve-rank-{rank}"  # NCCL refuses two ranks on one card of one host
    store = relayed or dist.FileStore(str(folder / "rendezvous"), size)  # type: ignore[attr-defined]
    store.set_timeout(HOST_DEADLINE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=HOST_DEADLINE)

    if relayed:
        relayed.authenticate(range(size), None)
    world, stages = BackendCommunicator(range(size), None, None), plan.stages
    (tp,) = filter(None, [_group(plan, stage, gpu, relayed) for stage in stages])
    firsts = _group(plan, [stage.start for stage in stages], gpu, relayed)
    if gpu:
        gpu.finish()
    world.agree(True)
    on_test()
    device = gpu.device if gpu else torch.device("cpu")
    for group, sends in (tp, False), (firsts, True):
        if group and group.size > 1:
            check_link(group, device, sends)
        world.agree(True)
    (stage,) = (index for index, members in enumerate(stages) if rank in members)
    return Grid(world, tp, firsts if firsts and tp.size == 1 else Pipeline(stage, len(stages), firsts, tp))


def _group(plan: Plan, members: Sequence[int], gpu: Gpu | None, relayed: RelayedStore | None) -> Communicator | None:
    """Every rank must take part in making it, and those that are not members get None."""
    is_member, ranks = dist.get_rank() in members, list(members)
    if len(ranks) == 1:
        return Communicator.solo() if is_member else None
    gloo = None if len(ranks) == len(plan.ranks) else dist.new_group(ranks, backend="gloo", timeout=HOST_DEADLINE)
    on_cards = gpu and gpu.device.type == "cuda"
    tensors = dist.new_group(ranks, backend="nccl", timeout=NCCL_DEADLINE) if on_cards else gloo
    if not is_member:
        return None
    if relayed and gloo:
        relayed.authenticate(ranks, gloo)
    backend = BackendCommunicator(ranks, tensors, gloo)
    if not gpu or len({plan.ranks[rank].node for rank in ranks}) > 1:  # hosts share no memory for an exchange
        return backend
    memory, deadline = SharedMemory(_map_together(backend), gpu), DEADLINE_SECONDS + plan.link_allowance
    return CardCommunicator(Exchange(backend.rank, backend.size, memory, gpu, deadline), backend)


def check_link(group: Communicator, device: torch.device, pipeline_parallel: bool) -> None:
    """Sends known values down every path, which also makes NCCL allocate its buffers now rather than mid-request."""
    group.agree(True)  # the devices' deadlines leave no time for a rank that is still compiling
    intact = True
    for n in (1001, MAX_EAGER_EXCHANGE_BYTES // 4 + 1):
        rows = torch.arange(group.size * n, dtype=torch.float32).view(group.size, n)
        mine = rows[group.rank].to(device)
        results = [
            (group.all_reduce(mine.clone()), rows.sum(0)),
            (group.all_gather(mine), rows),
            (group.broadcast(mine.clone(), group.size - 1), rows[-1]),
        ]
        if pipeline_parallel and group.rank > 0:
            results.append((group.receive(mine.clone(), group.rank - 1), rows[group.rank - 1]))
        if pipeline_parallel and group.rank < group.size - 1:
            group.send(mine, group.rank + 1)
        group.flush()
        intact &= all(torch.equal(arrived.cpu(), expected) for arrived, expected in results)
    group.check()
    if not group.agree(intact):
        raise UserError(
            "A test message between the cards arrived damaged. Check their risers and slots, or serve from one card "
            "with --rank-gpu-id."
        )


def _map_together(group: Communicator) -> mmap.mmap:
    """The driver pins only memory that no disk backs, hence /dev/shm. The file goes once every rank has mapped it."""
    n_bytes = shared_bytes(group.size)
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="htserve-") as own:
        with Path(os.fsdecode(group.share(os.fsencode(own.name))[0])).open("r+b") as first:
            try:
                os.posix_fallocate(first.fileno(), 0, n_bytes)
            except OSError as error:
                raise UserError(
                    f"The ranks need {n_bytes >> 20} MiB in /dev/shm ({error.strerror}). In Docker, raise --shm-size."
                ) from error
            mapping = mmap.mmap(first.fileno(), n_bytes)
        group.agree(True)
    return mapping
