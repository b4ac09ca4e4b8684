"""A reply as it grows, in the terms that every protocol is written from."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal

from htserve.engine import Generation
from htserve.errors import UserError
from htserve.messages import Logprobs, Output
from htserve.server.budget import BudgetedGeneration
from htserve.server.queued import QueuedGeneration
from htserve.text.conversation import ArgumentsDelta, CallStart, Event, ReasoningDelta, TextDelta
from htserve.text.detokenizer import Detokenizer
from htserve.text.reply import ReplyParser
from htserve.text.values import is_json

BlockKind = Literal["reasoning", "text", "call"]
Source = Generation | BudgetedGeneration | QueuedGeneration
Finish = Literal["stop", "length", "tool_calls"]


@dataclass(eq=False)
class Block:
    """A thought, a run of text, or one tool call, whose `text` is its arguments as JSON."""

    kind: BlockKind
    index: int  # among its choice's blocks
    name: str = ""
    text: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass(frozen=True)
class Delta:
    """What one step added to a choice. A writer that streams reads only this, since the choice may be ahead."""

    choice: "Choice"
    first: bool
    pieces: list[tuple[Block, str]]  # a call's first piece is empty
    tokens: list[int]
    logprobs: list[Logprobs]
    finish: Finish | None
    ended: bool  # the last of `tokens` is an end token, which has no text

    @property
    def text(self) -> str:
        """Of a choice without a parser, which has no thoughts or calls."""
        return "".join(piece for _, piece in self.pieces)


class Choice:
    """Turns one generation's tokens into blocks. Without a parser, all of it is text."""

    def __init__(self, index: int, prompt: list[int], detokenizer: Detokenizer, parser: ReplyParser | None) -> None:
        self.index, self.prompt = index, prompt
        self.scores: list[Logprobs] = []  # if they were asked for: of the prompt's tokens, from its second on
        self.blocks: list[Block] = []
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.n_cached = 0
        self.n_reasoning = 0  # the tokens up to the last step that added to a thought
        self.finish: Finish | None = None
        self.ended = False
        self._detokenizer, self._parser = detokenizer, parser

    @property
    def stopped_by(self) -> str | None:
        return self._detokenizer.stopped_by

    def whole(self) -> Delta:
        pieces = [(block, block.text) for block in self.blocks]
        return Delta(self, True, pieces, self.tokens, self.logprobs, self.finish, self.ended)

    def take(self, output: Output) -> Delta:
        first, tokens, finish = not self.tokens, output.tokens, output.finish
        self.ended = finish == "stop"
        text = self._detokenizer.feed(tokens[:-1] if self.ended else tokens)
        if self.stopped_by is not None:
            tokens, finish, self.ended = tokens[: self._detokenizer.n_kept - len(self.tokens)], "stop", False
        elif finish:
            text += self._detokenizer.finish()
        pieces = [self._extend(event) for event in self._parse(text, last=finish is not None)]
        logprobs = (output.logprobs or [])[: len(tokens)]

        self.tokens += tokens
        self.logprobs += logprobs
        if first:
            self.n_cached, self.scores = output.n_cached, output.scores or []
        if any(block.kind == "reasoning" for block, _ in pieces):
            self.n_reasoning = len(self.tokens)
        self.finish = self._reason_to_stop() if finish == "stop" else finish
        return Delta(self, first, pieces, tokens, logprobs, self.finish, self.ended)

    def _reason_to_stop(self) -> Finish:
        """Of the protocols' reasons, only "length" tells a client that a call is unfinished."""
        calls = [block for block in self.blocks if block.kind == "call"]
        return "stop" if not calls else "tool_calls" if is_json(calls[-1].text) else "length"

    def _parse(self, text: str, *, last: bool) -> list[Event]:
        if self._parser is None:
            return [TextDelta(text)] if text else []
        return self._parser.feed(text) + (self._parser.finish(is_cut=not self.ended) if last else [])

    def _extend(self, event: Event) -> tuple[Block, str]:
        if isinstance(event, CallStart):
            self.blocks.append(Block("call", len(self.blocks), event.name))
            return self.blocks[-1], ""
        if not isinstance(event, ArgumentsDelta):
            kind: BlockKind = "reasoning" if isinstance(event, ReasoningDelta) else "text"
            if not self.blocks or self.blocks[-1].kind != kind:
                self.blocks.append(Block(kind, len(self.blocks)))
        self.blocks[-1].text += event.text
        return self.blocks[-1], event.text


class Reply:
    """Reads its generations as fast as they come, so a stop string ends the work however slowly the client reads.

    Whoever receives one must close it.
    """

    def __init__(self, n_prompt: int, n_per_prompt: int, on_close: Callable[["Reply"], None]) -> None:
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self.n_prompt = n_prompt
        self.choices: list[Choice] = []
        self.error: Exception | None = None
        self.started_at = self.first_at = self.last_at = time.monotonic()
        self._n_per_prompt, self._on_close = n_per_prompt, on_close
        self._generations: list[Source] = []
        self._readers: list[asyncio.Task[None]] = []
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    @property
    def n_cached(self) -> int:
        return sum(choice.n_cached for choice in self.choices[:: self._n_per_prompt])

    @property
    def n_generated(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def prompt_seconds(self) -> float:
        """Until the first token, and so with any wait for the model."""
        return self.first_at - self.started_at

    @property
    def decode_seconds(self) -> float:
        return self.last_at - self.first_at

    def add(self, generation: Source, prompt: list[int], detokenizer: Detokenizer, parser: ReplyParser | None) -> None:
        self.choices.append(Choice(len(self.choices), prompt, detokenizer, parser))
        self._generations.append(generation)
        self._readers.append(asyncio.create_task(self._read(generation, self.choices[-1])))

    def close(self) -> None:
        for generation, reader in zip(self._generations, self._readers, strict=True):
            generation.cancel()
            reader.cancel()
        self._on_close(self)

    async def deltas(self) -> AsyncIterator[Delta]:
        n_unfinished = len(self.choices)
        while n_unfinished:
            delta = await self._deltas.get()
            if isinstance(delta, Exception):
                self.error = delta
                raise delta
            n_unfinished -= delta.finish is not None
            yield delta

    async def _read(self, generation: Source, choice: Choice) -> None:
        try:
            async for output in generation:
                if output.error is not None:
                    raise UserError(output.error)
                self.last_at = time.monotonic()
                if self.first_at == self.started_at:
                    self.first_at = self.last_at
                self._deltas.put_nowait(choice.take(output))
                if choice.stopped_by is not None:
                    generation.cancel(n_kept=len(choice.tokens))
        except Exception as error:  # raised again by `deltas`, where the client can be told
            self._deltas.put_nowait(error)
