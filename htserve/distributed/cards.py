"""A group of GPU ranks: picks the transport for each message."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from htserve.distributed.backend import BackendCommunicator
from htserve.distributed.communicator import Communicator
from htserve.distributed.exchange import Exchange

# An exact exchange sends a third more bytes than it carries, and every rank reads all. Larger messages go through NCCL.
MAX_EAGER_EXCHANGE_BYTES = 256 << 10


class CardCommunicator(Communicator):
    """A decode step's rows, and what is small or in a graph, go through host memory, and the rest through NCCL.

    Both ends of a message see the same size and capture the same steps, so they pick alike.
    """

    def __init__(self, exchange: Exchange, backend: BackendCommunicator) -> None:
        self.rank, self.size = backend.rank, backend.size
        self._exchange = exchange
        self._backend = backend

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._transport(x).all_reduce(x)

    def sum_rows(self, x: Tensor) -> Tensor:
        return self._exchange.sum_rows(x)

    def start_sum(self, x: Tensor) -> Callable[[], object]:
        return self._backend.start_sum(x)

    def summing_kernel(self, source: Path, name: str) -> Callable[..., None]:
        return self._exchange.summing_kernel(source, name)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._transport(x).all_gather(x)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        return self._transport(x).broadcast(x, source)

    def send(self, x: Tensor, to: int) -> None:
        self._transport(x).send(x, to)

    def receive(self, x: Tensor, source: int) -> Tensor:
        return self._transport(x).receive(x, source)

    def flush(self) -> None:
        self._backend.flush()

    def check(self) -> None:
        self._exchange.check()

    def share(self, data: bytes) -> list[bytes]:
        return self._backend.share(data)

    def _transport(self, x: Tensor) -> Communicator:
        if x.nbytes <= MAX_EAGER_EXCHANGE_BYTES or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._exchange
        return self._backend
