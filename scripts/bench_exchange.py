#!/usr/bin/env python3
"""Times a decode step's sum through host memory inside a graph, with the streams of one card standing in for the ranks.

All of them share that card's link, and none crosses between cards: this is the protocol's cost, not a rig's.
"""

import itertools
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
    """The median time of one exchange. Each rank has its own stream and graph."""
    tensors = [torch.zeros(n_tokens, N_EMBD, device="cuda") for _ in ranks]
    streams, graphs = [torch.cuda.Stream() for _ in ranks], [torch.cuda.CUDAGraph() for _ in ranks]
    for rank, x, stream, graph in zip(ranks, tensors, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(N_EXCHANGES):
                rank.sum_rows(x)
    ends = []
    for _ in range(1 + N_REPLAYS):  # the first brings the ranks into step
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        ends.append(streams[0].record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    ranks[0].check()
    times = [1000 * start.elapsed_time(end) / N_EXCHANGES for start, end in itertools.pairwise(ends)]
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
