"""The path to the engine for a model that pools: many inputs in, a vector for each out."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from htserve.engine import Engine
from htserve.engine.registry import Ticket
from htserve.engine.requests import MAX_WAITING, require_place
from htserve.errors import UserError
from htserve.messages import Output, Submit
from htserve.server.errors import ApiError
from htserve.server.lanes import Lane
from htserve.server.meter import Meter
from htserve.specs.pooling import Pooling
from htserve.text.passages import Passages
from htserve.text.tokenizer import PromptTooLong, Tokenizer

MAX_INPUTS = 2048  # OpenAI's limit

Input = TypeVar("Input")


class Pooled(NamedTuple):
    values: NDArray[np.float32]  # a row or a number for each input
    n_tokens: int


class Embedder:
    """All requests' inputs share the engine's passes. A long batch feeds in a few at a time, and holds up no other."""

    def __init__(
        self,
        engine: Engine,
        spec: Pooling,
        tokenizer: Tokenizer,
        meter: Meter,
        take_ticket: Callable[[], Ticket] | None,
    ) -> None:
        self.spec = spec
        self._engine, self._meter, self._take_ticket = engine, meter, take_ticket
        self._passages, self._lane = Passages(tokenizer, engine.plan.context_length), Lane()
        self._n_places = min(2 * engine.max_running, MAX_WAITING)  # one pass running, and the next one ready
        self._places = asyncio.Semaphore(self._n_places)
        self._n_open = 0

    async def embed(
        self,
        protocol: str,
        inputs: Sequence[str | list[int]],
        dimensions: int | None,
        *,
        truncate: bool,
        idle_seconds: float | None = None,
    ) -> Pooled:
        """Vectors of length 1, made of the first `dimensions` values."""
        if (dimensions or 0) > self.spec.n_values:
            raise UserError(f"dimensions is {dimensions}, but this model's vectors have {self.spec.n_values}.")
        prepare = partial(self._passages.single, truncate=truncate)
        values, n_tokens = await self._pool(protocol, inputs, prepare, idle_seconds)
        vectors = values[:, :dimensions]
        return Pooled(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12), n_tokens)

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool) -> Pooled:
        """The logit of each document's relevance."""
        values, n_tokens = await self._pool("rerank", documents, partial(self._passages.pair, query, truncate=truncate))
        return Pooled(values[:, 0] - values[:, 1:].sum(1), n_tokens)

    async def _pool(
        self, protocol: str, inputs: Sequence[Input], prepare: Callable[[Input], list[int]], idle: float | None = None
    ) -> Pooled:
        if len(inputs) > MAX_INPUTS:
            raise UserError(f"One request may have at most {MAX_INPUTS} inputs. Send several requests.")
        prompts = await self._lane.run(inputs, lambda: [_prepared(prepare, *pair) for pair in enumerate(inputs)])
        require_place(self._n_open, 0)
        ticket = self._take_ticket and self._take_ticket()
        started_at, outputs, end = time.monotonic(), dict[int, Output](), "error"
        self._n_open += 1
        try:
            if ticket:
                await ticket.wait()
            self._engine.keep_awake(idle)
            await self._run(prompts, outputs)
            end = "stop"
        except asyncio.CancelledError:
            end = "cancelled"
            raise
        finally:
            self._n_open -= 1
            if ticket:
                ticket.release()
            n_tokens, n_cached = sum(len(prompts[at]) for at in outputs), sum(it.n_cached for it in outputs.values())
            self._meter.count_pooled(protocol, end, n_tokens, n_cached, time.monotonic() - started_at)
        values = np.frombuffer(b"".join(outputs[index].vector for index in range(len(prompts))), np.float32)
        return Pooled(values.reshape(-1, self.spec.n_values), n_tokens)

    async def _run(self, prompts: list[list[int]], outputs: dict[int, Output]) -> None:
        queue = enumerate(prompts)
        feeders = [asyncio.create_task(self._feed(queue, outputs)) for _ in prompts[: self._n_places]]
        try:
            await asyncio.gather(*feeders)
        finally:
            for feeder in feeders:
                feeder.cancel()

    async def _feed(self, queue: Iterator[tuple[int, list[int]]], outputs: dict[int, Output]) -> None:
        for index, prompt in queue:
            async with self._places:
                generation = self._engine.generate(Submit(0, prompt, max_tokens=0))
                try:
                    outputs[index] = await anext(generation)
                finally:
                    generation.cancel()


def _prepared(prepare: Callable[[Input], list[int]], index: int, input: Input) -> list[int]:
    try:
        tokens = prepare(input)
    except PromptTooLong as error:
        message = (
            f"Input {index} comes to {error.n_tokens} tokens, and the maximum context length is {error.limit}. "
            'Shorten it, or send "truncate": true.'
        )
        raise ApiError(400, message, code="context_length_exceeded", param="input") from None
    if not tokens:
        raise UserError(f"Input {index} is empty.")
    return tokens
