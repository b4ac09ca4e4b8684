"""The ranks as a grid: pipeline stages, each of which is a tensor split."""

from torch import Tensor

from htserve.distributed.communicator import Communicator


class Grid(Communicator):
    """All ranks, for what their processes must settle together. Tensors go through `tp` and `pp`.

    `tp` is the ranks of this one's stage. In `pp`, each stage counts as one rank.
    """

    def __init__(self, world: Communicator, tp: Communicator, pp: Communicator) -> None:
        self.rank, self.size = world.rank, world.size
        self._world, self.tp, self.pp = world, tp, pp

    def flush(self) -> None:
        self.tp.flush()
        self.pp.flush()

    def check(self) -> None:
        self.tp.check()
        self.pp.check()

    def share(self, data: bytes) -> list[bytes]:
        return self._world.share(data)


class Pipeline(Communicator):
    """Stages of several ranks, which all hold the same values. So a message crosses once, between their first ranks.

    `firsts` is the group of those, and None on any other rank.
    """

    def __init__(self, stage: int, n_stages: int, firsts: Communicator | None, tp: Communicator) -> None:
        self.rank, self.size = stage, n_stages
        self._firsts, self._tp = firsts, tp

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        if self._firsts:
            self._firsts.broadcast(x, source)
        return x if self.rank == source else self._tp.broadcast(x, 0)

    def send(self, x: Tensor, to: int) -> None:
        if self._firsts:
            self._firsts.send(x, to)

    def receive(self, x: Tensor, source: int) -> Tensor:
        if self._firsts:
            self._firsts.receive(x, source)
        return self._tp.broadcast(x, 0)

    def flush(self) -> None:
        if self._firsts:
            self._firsts.flush()

    def check(self) -> None:
        if self._firsts:
            self._firsts.check()
