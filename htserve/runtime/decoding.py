"""The decode step of one shape, as three CUDA graphs."""

from collections.abc import Callable

import torch
from cuda.bindings import driver
from torch import Tensor

from htserve.cuda.calls import checked
from htserve.layers.seats import Seats
from htserve.runtime.model import Commit, Model


class DecodeStep:
    """Call `draft`, `verify` and `commit` in turn, and read `result` before any other step runs: they share memory.

    They are separate so that the host can work out a grammar's masks for the drafts while they are being verified.
    """

    result: Commit

    def __init__(self, model: Model, seats: Seats, seat_ids: Tensor, drafts: Tensor, masks: Tensor, depth: int) -> None:
        self._model, self._seats, self._depth = model, seats, depth
        self._seat_ids, self._drafts, self._masks = seat_ids, drafts, masks
        self.draft: Callable[[], None] = self._draft if depth else lambda: None
        self.verify: Callable[[], None] = self._verify
        self.commit: Callable[[], None] = self._commit

    def capture(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        if self._depth:
            self.draft = _captured(self._draft, pool)
        self.verify = _captured(self._verify, pool)
        self.commit = _captured(self._commit, pool)

    def _draft(self) -> None:
        self._model.draft(self._seat_ids, self._drafts, self._depth)

    def _verify(self) -> None:
        self._batch = self._seats.window(self._seat_ids, self._drafts, 0, self._depth + 1)
        self._hidden = self._model.forward(self._batch)

    def _commit(self) -> None:
        self.result = self._model.commit(self._batch, self._hidden, self._masks)


def _captured(phase: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's threads may call CUDA meanwhile
    phase()
    graph.capture_end()
    # Otherwise the first replay would allocate the graph's device memory.
    checked(driver.cuGraphUpload(graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream))
    return graph.replay
