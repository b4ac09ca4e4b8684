"""Real processes exchange real tensors: over gloo, and through the exchange kernel on a card or in the emulator."""

import functools
import mmap
import random
import time
from types import SimpleNamespace

import pytest
import torch

from htserve.cuda import Gpu
from htserve.distributed import Communicator, connect
from htserve.distributed.cards import MAX_EAGER_EXCHANGE_BYTES
from htserve.distributed.exchange import LANES, Exchange, ExchangeTimeout, SharedMemory, shared_bytes
from htserve.distributed.relayed_store import SECRET, RelayedStore
from htserve.distributed.rendezvous import check_link
from htserve.errors import UserError
from htserve.layers import row_parallel
from htserve.messages import Entry
from htserve.planning.plan import stages_of
from htserve.runtime.channel import entry_path
from tests.distributed.ranks import run_ranks
from tests.emulator import CONSUMER_ARCHS, CompilingGpu, EmulatedGpu
from tests.tiers import slow_except

SIZES = [0, 1, 2, 767, 769, 3 * LANES + 4, 5 * LANES + 700, MAX_EAGER_EXCHANGE_BYTES // 4 + 5]


def plan_of(size, on_card, stage_ratios=None):
    ranks = [SimpleNamespace(card=SimpleNamespace(uuid="one card") if on_card else None, node=0)] * size
    return SimpleNamespace(ranks=ranks, stages=stages_of(size, True, stage_ratios), link_allowance=0, interface="lo")


def join(rank, size, folder, kind, stage_ratios=None):
    gpu = {"gloo": lambda: None, "emulator": EmulatedGpu, "card": Gpu}[kind]()
    grid = connect(plan_of(size, kind == "card", stage_ratios), rank, folder, gpu)
    return grid if stage_ratios else grid.pp, gpu.device if gpu else "cpu"


def same_bits(a, b):
    return a.shape == b.shape and a.cpu().numpy().tobytes() == b.numpy().tobytes()


def converse(rank, size, folder, kind):
    """Every rank draws the same operations and data, and dawdles in its own way. Gives those that went wrong."""
    group, device = join(rank, size, folder, kind)
    script, dawdle, wrong = random.Random(0), random.Random(rank), []
    torch.manual_seed(0)
    cases = [(operation, n) for operation in ("sum", "gather", "broadcast", "burst") for n in SIZES]
    for operation, n in script.sample(cases, len(cases)):
        time.sleep(dawdle.choice([0, 0, 0.01]))
        source, target = script.sample(range(size), 2)
        floats = torch.randn(size, n) * 10 ** torch.randn(size, n)
        words = torch.randint(-(2**62), 2**62, (size, n // 2, 1))
        if operation == "sum":
            total, expected = group.all_reduce(floats[rank].to(device, copy=True)), functools.reduce(torch.add, floats)
            by_nccl = kind == "card" and 4 * n > MAX_EAGER_EXCHANGE_BYTES
            right = torch.allclose(total.cpu(), expected, atol=1e-2) if by_nccl else same_bits(total, expected)
        elif operation == "gather":
            right = same_bits(group.all_gather(words[rank].to(device)), words)
        elif operation == "broadcast":
            right = same_bits(group.broadcast(words[rank].to(device, copy=True), source), words[source])
        else:
            right, x = True, torch.empty(n, device=device)
            for i in range(4):  # more than the two buffers, from a tensor that is reused at once
                if rank == source:
                    group.send(x.copy_(floats[0] + i), target)
                elif rank == target:
                    right &= same_bits(group.receive(x, source), floats[0] + i)
        wrong += [] if right else [(operation, n)]
    group.flush()
    group.check()
    return wrong, group.share(b"x" * rank), group.agree(True), group.agree(rank != 1)


@pytest.mark.parametrize(
    ("kind", "size"), [("gloo", 3), ("emulator", 3), pytest.param("card", 3, marks=pytest.mark.gpu)]
)
def test_every_operation_is_exact(tmp_path, kind, size):
    assert run_ranks(size, converse, size, tmp_path, kind) == [([], [b"", b"x", b"xx"], True, False)] * size


def pass_through_stages(rank, folder, kind):
    """Each stage adds the sum of its ranks' numbers, and the last tells all."""
    grid, device = join(rank, 5, folder, kind, ((1, 1), (1,), (1, 1)))
    tp, pp, results = grid.tp, grid.pp, []
    for n in 3, MAX_EAGER_EXCHANGE_BYTES // 4 + 5:
        x = torch.zeros(n, device=device)
        if pp.rank:
            pp.receive(x, pp.rank - 1)
        x += tp.all_reduce(torch.full_like(x, 10.0**rank))
        if pp.rank < 2:
            pp.send(x, pp.rank + 1)
        results.append((x.unique().tolist(), pp.broadcast(x, 2).unique().tolist()))
    grid.flush()
    grid.check()
    return results, grid.share(bytes([rank]))


@pytest.mark.parametrize(
    "kind", [*slow_except(["gloo", "emulator"], "gloo"), pytest.param("card", marks=pytest.mark.gpu)]
)
def test_a_grid_sums_within_stages_and_passes_between_them(tmp_path, kind):
    everyone = [bytes([rank]) for rank in range(5)]
    expected = [([([partial], [11111])] * 2, everyone) for partial in (11, 11, 111, 11111, 11111)]
    assert run_ranks(5, pass_through_stages, tmp_path, kind) == expected


def join_across_hosts(rank, folder, knows_secret):
    """A folder stands in for the hub. An impostor has found the ranks' ports, but has not got what the hub sent."""

    def path_of(key):
        return entry_path(folder, "a guess" if rank and key == SECRET and not knows_secret else key)

    def publish(entry):
        (draft := folder / f"draft-{rank}").write_bytes(entry.value)
        draft.replace(entry_path(folder, entry.key))

    publish(Entry("a guess", b"?"))
    ranks = [SimpleNamespace(card=None, node=node) for node in range(2)]
    plan = SimpleNamespace(ranks=ranks, stages=stages_of(2, True, None), interface="lo")
    try:
        return connect(plan, rank, folder, None, relayed=(_ := RelayedStore(path_of, publish))).share(bytes([rank]))
    except UserError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("knows_secret", [True, False])
def test_ranks_on_several_hosts_prove_a_secret_before_any_tensor_crosses(tmp_path, knows_secret):
    refusal = "What connected to rank 0 as rank 1 did not prove the cluster's key."
    assert run_ranks(2, join_across_hosts, tmp_path, knows_secret)[0] == ([b"\0", b"\1"] if knows_secret else refusal)


def replay_a_graph(rank, folder):
    group, device = join(rank, 2, folder, "card")
    x = torch.full((MAX_EAGER_EXCHANGE_BYTES // 2,), rank + 1.0, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        group.all_reduce(x)
        if rank == 0:
            group.send(x + 1, 1)
        else:
            group.receive(x, 0)
        gathered = group.all_gather(group.broadcast(x, 1)[:3])
    for _ in range(3):
        graph.replay()
    results = x.unique().tolist(), gathered.unique().tolist()
    group.check()
    return results


@pytest.mark.gpu
def test_exchanges_replay_in_a_graph(tmp_path):
    assert run_ranks(2, replay_a_graph, tmp_path) == [([19], [19])] * 2


def test_a_missed_deadline_ends_the_wait_and_stops_every_rank(gpu):
    memory = SharedMemory(mmap.mmap(-1, shared_bytes(2)), gpu)
    absent, waiting = (Exchange(rank, 2, memory, gpu, deadline_seconds=0.05) for rank in range(2))
    absent.check()
    waiting.all_reduce(torch.ones(100, device=gpu.device)).cpu()
    for exchange in absent, waiting:
        with pytest.raises(ExchangeTimeout, match="Rank 1 gave up"):
            exchange.check()


def test_a_link_that_damages_data_is_refused():
    class Noisy(Communicator):
        def all_gather(self, x):
            return x[None] + 1

    check_link(Communicator.solo(), torch.device("cpu"), pipeline_parallel=True)
    with pytest.raises(UserError, match="damaged"):
        check_link(Noisy(), torch.device("cpu"), pipeline_parallel=True)


@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_the_exchange_compiles_for_consumer_cards(arch):
    gpu = CompilingGpu(arch)
    exchange = Exchange(0, 8, SharedMemory(mmap.mmap(-1, shared_bytes(8)), gpu), gpu)
    exchange.summing_kernel(row_parallel.SOURCE, "sum_and_norm")
    gpu.finish()
    assert exchange.all_gather(exchange.sum_rows(exchange.all_reduce(torch.ones(5, 2)))).shape == (8, 5, 2)
