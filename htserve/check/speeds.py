"""How fast a card's memory is, and how fast the cards add up their results."""

import time
from collections.abc import Callable, Iterator

import torch

from htserve.check.findings import Finding
from htserve.distributed import Communicator
from htserve.planning.plan import Card

COPY_BYTES = 256 << 20  # several times any card's L2
N_EMBD, CHUNK_TOKENS = 5120, 1024  # of a 27B


def measure_memory(card: Card, device: torch.device) -> Finding:
    source, target = torch.zeros(2, COPY_BYTES // 4, device=device)
    rate = 2 * COPY_BYTES / _seconds(lambda: target.copy_(source), 20)
    return Finding("Memory", True, f"copies at {rate / 1e9:.0f} GB/s, of {card.bandwidth / 1e9:.0f} on paper")


def measure_sums(group: Communicator, device: torch.device) -> Iterator[Finding]:
    chunk = torch.arange(CHUNK_TOKENS * N_EMBD, device=device).view(-1, N_EMBD)
    chunk = chunk.remainder(31).float()  # sums stay under 2,048 for dozens of cards, so nothing is rounded

    def sum_halves(halves: torch.Tensor) -> torch.Tensor:
        group.start_sum(halves)()
        return halves

    yield _measure_sum("Exchange", group, group.sum_rows, chunk[:1], 50)
    yield _measure_sum("NCCL", group, sum_halves, chunk.half(), 3)


def _measure_sum(
    name: str, group: Communicator, add: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor, n_times: int
) -> Finding:
    own, total = values + group.rank, values * group.size + sum(range(group.size))
    sums: list[torch.Tensor] = []
    group.agree(True)
    seconds = _seconds(lambda: sums.append(add(own.clone())), n_times)
    group.check()
    if not group.agree(all(torch.equal(each, total) for each in sums)):
        return Finding(name, False, "a sum arrived damaged")
    return Finding(name, True, f"sums {values.nbytes >> 10:,} KiB in {seconds * 1e3:.3f} ms")


def _seconds(work: Callable[[], object], n_times: int) -> float:
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(n_times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / n_times
