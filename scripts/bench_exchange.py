#!/usr/bin/env python3
"""Times a decode step's sum through host memory inside a graph, with the streams of one card standing in for the ranks.

All of them share that card's link, and none crosses between cards: this is the protocol's cost, not a rig's.
"""

import mmap
import statistics

import torch

from htserve.cuda import Gpu
from htserve.distributed.exchange import Exchange, SharedMemory, shared_bytes

N_EMBD = 5120
TOKENS = (1, 4, 8, 32)
N_EXCHANGES = 200
N_REPLAYS = 7


def microseconds(ranks: list[Exchange], n_tokens: int) -> float:
    """The median time of one exchange. Each rank is a branch of one graph, so that they all start together."""
    tensors = [torch.zeros(n_tokens, N_EMBD, device="cuda") for _ in ranks]
    branches = [torch.cuda.Stream() for _ in ranks]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for rank, x, branch in zip(ranks, tensors, branches, strict=True):
            branch.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(branch):
                for _ in range(N_EXCHANGES):
                    rank.sum_rows(x)
        for branch in branches:
            torch.cuda.current_stream().wait_stream(branch)
    times = []
    for _ in range(N_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        ranks[0].check()
        times.append(1000 * start.elapsed_time(end) / N_EXCHANGES)
    return statistics.median(times)


def main() -> None:
    gpu = Gpu()
    print(f"{torch.cuda.get_device_name()}: microseconds for one sum of tokens {N_EMBD} wide")
    print("ranks" + "".join(f"{n_tokens:10}" for n_tokens in TOKENS))
    for size in (2, 3, 4):
        memory = SharedMemory(mmap.mmap(-1, shared_bytes(size)), gpu)
        ranks = [Exchange(rank, size, memory, gpu, deadline_seconds=2) for rank in range(size)]
        gpu.finish()
        print(f"{size:5}" + "".join(f"{microseconds(ranks, n_tokens):10.1f}" for n_tokens in TOKENS))


if __name__ == "__main__":
    main()
