"""The decode step of one shape, as three CUDA graphs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from cuda.bindings import driver
from torch import Tensor

from htserve.cpu import Cpu
from htserve.cuda.calls import checked
from htserve.runtime.model import Commit, Model
from htserve.runtime.replay import Forward, Replayed

Phase = Callable[[], None]


@dataclass(frozen=True)
class Inputs:
    """What the host tells the graphs, at addresses that never change."""

    req_indices: Tensor  # int32 [max_running]; -1 is padding
    drafts: Tensor  # int32 [max_running, MAX_DRAFTS]
    masks: Tensor  # int32 [rows, n_vocab / 32]
    shortlist: Tensor  # int32 [n_shortlist_tiles]


class DecodeStep:
    """Call `draft`, `verify` and `commit` in turn, and read `result` before any other step runs: they share memory.

    They are separate so that the host can work out a grammar's masks for the drafts while they are being verified.
    """

    result: Commit

    def __init__(self, model: Model, inputs: Inputs, bucket: int, depth: int) -> None:
        self._model, self._masks, self._depth = model, inputs.masks, depth
        self._req_indices, self._drafts = inputs.req_indices[:bucket], inputs.drafts[:bucket]
        self._shortlist = inputs.shortlist
        modes = [] if not depth else [False, True] if len(inputs.shortlist) else [False]
        self._drafting: dict[bool, Phase] = {mode: functools.partial(self._draft, mode) for mode in modes}
        self.forward: Forward = model.forward
        self.verify: Phase = self._verify
        self.commit: Phase = self._commit

    def capture(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        self._drafting = {mode: _captured(functools.partial(self._draft, mode), pool) for mode in self._drafting}
        self.verify = _captured(self._verify, pool)
        self.commit = _captured(self._commit, pool)

    def record(self, cpu: Cpu) -> None:
        self.forward = Replayed(cpu, self._model.forward)

    def draft(self, shortlisted: bool) -> None:
        if self._depth:
            if not shortlisted:
                self._model.draw_sketches(len(self._req_indices))
            self._drafting[shortlisted]()

    def _draft(self, shortlisted: bool) -> None:
        self._model.draft(self._req_indices, self._drafts, self._depth, self._shortlist if shortlisted else None)

    def _verify(self) -> None:
        self.batch = self._model.window(self._req_indices, self._drafts, self._depth)
        self._hidden = self.forward(self.batch)

    def _commit(self) -> None:
        self.result = self._model.commit(self.batch, self._hidden, self._masks)


def _captured(phase: Phase, pool: "torch.cuda._POOL_HANDLE") -> Phase:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's threads may call CUDA meanwhile
    phase()
    graph.capture_end()
    # Otherwise the first replay would allocate the graph's device memory.
    checked(driver.cuGraphUpload(graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream))
    return graph.replay
