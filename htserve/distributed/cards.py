"""A group of GPU ranks: picks the transport for each message."""

import torch
from torch import Tensor

from htserve.distributed.backend import BackendCommunicator
from htserve.distributed.communicator import Communicator
from htserve.distributed.exchange import Exchange

# The exchange sends an epoch beside every value, and so twice the bytes. Above this size NCCL wins despite its latency.
MAX_EAGER_EXCHANGE_BYTES = 256 << 10


class CardCommunicator(Communicator):
    """What is small or in a graph goes through host memory, and the rest through NCCL.

    Both ends of a message see the same size and capture the same steps, so they pick alike.
    """

    def __init__(self, exchange: Exchange, backend: BackendCommunicator) -> None:
        self.rank, self.size = backend.rank, backend.size
        self._exchange = exchange
        self._backend = backend

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._transport(x).all_reduce(x)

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
