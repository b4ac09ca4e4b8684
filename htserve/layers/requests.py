"""The running requests, as the device knows them. A decode step reads and updates these tables without the host."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from htserve.cuda import Gpu
from htserve.layers.caches import Caches
from htserve.messages import GREEDY_BELOW, MAX_END_TOKENS, Admit, MapPages
from htserve.planning.plan import Plan
from htserve.specs.span import Span

ONE_GENERATED = 2  # see batch.cuh
RECORD = np.dtype(
    [(name, "i4") for name in ("length", "limit", "slot", "adjusted", "constrained", "top_k")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(name, "f4") for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")]
    + [("seed", "u8"), ("rope_offset", "i4"), ("padding", "i4"), ("end_tokens", "i4", MAX_END_TOKENS)]
)


class RequestTable:
    def __init__(self, plan: Plan, vocab: Span, caches: Caches, gpu: Gpu | None) -> None:
        self.device = gpu.device if gpu else torch.device("cpu")
        self.records = self._table(plan.max_running, RECORD.itemsize, dtype=torch.uint8)
        self.history = self._table(plan.max_running, plan.context_length)
        self.page_tables = self._table(plan.max_running, -(-plan.context_length // plan.page_tokens))
        n_sampled = 0 if plan.target.pooling else len(vocab)
        self.counts = self._table(plan.max_running, n_sampled)
        self.biases = self._table(plan.max_running, n_sampled, dtype=torch.float32)
        self._vocab, self._caches = vocab, caches
        self._recurrent = plan.recurrent
        self.admitted: dict[int, Admit] = {}  # by req_index

    def _table(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int32) -> Tensor:
        """Copies to the device without waiting for the steps that it is still running."""
        host = torch.from_numpy(np.array(values, dtype))
        return host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host

    def admit(self, request: Admit) -> None:
        req_index, sampling = request.req_index, request.sampling
        penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty)
        adjusted = penalties != (0, 0, 1) or bool(sampling.logit_bias)
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        # The row at `length` draws a token. A request that wants none has no such row.
        length = len(request.tokens) - (request.limit > len(request.tokens))
        top_k = min(sampling.top_k, 2**31 - 1)
        end_tokens = (request.end_tokens + [-1] * MAX_END_TOKENS)[:MAX_END_TOKENS]
        fields = (
            length, request.limit, request.slot, adjusted, request.constraint is not None, top_k, temperature,
            sampling.top_p, sampling.min_p, *penalties, sampling.seed, request.rope_offset, 0, end_tokens,
        )  # fmt: skip
        self.records[req_index] = self.upload(np.array([fields], RECORD).view(np.uint8), np.uint8)
        self.history[req_index, : len(request.tokens)] = self.upload(request.tokens)
        self.admitted[req_index] = request
        if adjusted:
            self._admit_adjustments(request)
        # Without recurrent state a slot is not cached, so whatever it holds is another request's.
        if request.n_cached == 0 or not self._recurrent:
            self._caches.headers[request.slot] = 0

    def _admit_adjustments(self, request: Admit) -> None:
        tokens, bias = np.array(request.tokens), request.sampling.logit_bias
        size = max(self._vocab.stop, tokens.max() + 1, max(bias, default=0) + 1)
        counts = ONE_GENERATED * np.bincount(tokens[request.n_prompt :], minlength=size)
        counts[tokens[: request.n_prompt]] += 1
        biases = np.zeros(size)
        biases[list(bias)] = list(bias.values())
        own = slice(self._vocab.start, self._vocab.stop)
        self.counts[request.req_index] = self.upload(counts[own])
        self.biases[request.req_index] = self.upload(biases[own], np.float32)

    def map_pages(self, change: MapPages) -> None:
        self.page_tables[change.req_index, change.first : change.first + len(change.pages)] = self.upload(change.pages)

    @property
    def host_records(self) -> NDArray[np.void]:
        """For the plain twins: a view of `records` by field."""
        return self.records.numpy().view(RECORD)[:, 0]
