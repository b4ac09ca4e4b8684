"""A group over torch.distributed: gloo between CPU ranks, NCCL between cards."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from htserve.distributed.communicator import Communicator

MAX_SENDS_IN_FLIGHT = 2  # to one rank; each holds a copy of its tensor
# Gathering into a list would make NCCL allocate a second copy. Newer torch has renamed the call.
_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class BackendCommunicator(Communicator):
    """Of the ranks in `members`. Tensors cross through the process group `backend`, and bytes through `gloo`."""

    def __init__(self, members: Sequence[int], backend: Any, gloo: Any) -> None:
        self.rank, self.size = members.index(dist.get_rank()), len(members)
        self._members, self._backend, self._gloo = members, backend, gloo
        self._sends: defaultdict[int, deque[tuple[Any, Tensor]]] = defaultdict(deque)

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            dist.all_reduce(x, group=self._backend)
            return x
        first, *others = self.all_gather(x)
        x.copy_(first)
        for other in others:
            x += other
        return x

    def start_sum(self, x: Tensor) -> Callable[[], object]:
        return dist.all_reduce(x, group=self._backend, async_op=True).wait  # with NCCL the stream waits, not the host

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        _gather_flat(_bytes(gathered), _bytes(x), group=self._backend)
        return gathered

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        dist.broadcast(_bytes(x), self._members[source], group=self._backend)
        return x

    def send(self, x: Tensor, to: int) -> None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():  # between hosts; a graph can leave nothing in flight
            dist.send(_bytes(x), self._members[to], group=self._backend)
            return
        sends = self._sends[to]
        if len(sends) == MAX_SENDS_IN_FLIGHT:
            sends.popleft()[0].wait()  # with NCCL the stream waits, not the host
        copy = _bytes(x).clone()
        sends.append((dist.isend(copy, self._members[to], group=self._backend), copy))

    def receive(self, x: Tensor, source: int) -> Tensor:
        dist.recv(_bytes(x), self._members[source], group=self._backend)
        return x

    def flush(self) -> None:
        for sends in self._sends.values():
            while sends:
                sends.popleft()[0].wait()

    def share(self, data: bytes) -> list[bytes]:
        lengths = torch.empty(self.size, 1, dtype=torch.int64, device="cpu")
        dist.all_gather(list(lengths), lengths.new_tensor([len(data)]), group=self._gloo)
        rows = torch.empty(self.size, int(lengths.max()) + 1, dtype=torch.uint8, device="cpu")
        own = torch.frombuffer(bytearray(data.ljust(rows.shape[1])), dtype=torch.uint8)
        dist.all_gather(list(rows), own, group=self._gloo)
        return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths.flatten().tolist(), strict=True)]


def _bytes(x: Tensor) -> Tensor:
    """The backends move bytes alike, but know different types."""
    return x.view(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)
