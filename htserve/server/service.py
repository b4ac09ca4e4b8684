"""The one path from a request, of any protocol, to the engine."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Self

from htserve.engine import Engine, Generation
from htserve.engine.registry import Ticket
from htserve.errors import UserError
from htserve.messages import Constraint, Image, Sampling, Submit
from htserve.server.budget import BudgetedGeneration
from htserve.server.defaults import Defaults
from htserve.server.embedder import Embedder
from htserve.server.lanes import Lane
from htserve.server.meter import Meter
from htserve.server.profiles import Profile, Purpose
from htserve.server.queued import QueuedGeneration
from htserve.server.reply import Reply
from htserve.server.settings import Settings, overridden
from htserve.text.album import AlbumMaker
from htserve.text.chat import Chat, Prompt, ThinkingBudget
from htserve.text.conversation import Conversation, OutputFormat, ToolChoice
from htserve.text.detokenizer import Detokenizer
from htserve.text.infill import Gap, infill_prompt
from htserve.text.reply import ReplyParser
from htserve.text.tokenizer import PromptTooLong, Tokenizer

MAX_CHOICES = 128
MIDDLE_SHARE = 0.25  # of the context: the most that an infill's prompt is cut to leave for the reply
MAX_COUNTED_TOKENS = 1 << 21  # for the routes that only count, which must answer beyond the context too
NO_TOOLS = "Its template cannot call tools, so those that requests offer are left out. Another --chat-template may."

ROUTES: dict[Purpose, str] = {
    "generating text": "/v1/chat/completions",
    "embedding": "/v1/embeddings",
    "reranking": "/v1/rerank",
}


class _Job(NamedTuple):
    tokens: list[int]
    branch_points: list[int]
    constraint: Constraint | None
    readers: Callable[[], tuple[Detokenizer, ReplyParser | None]]
    budget: ThinkingBudget | None = None
    images: Sequence[Image] = ()


class Service:
    """Whatever takes time in proportion to a request's text runs off the event loop."""

    def __init__(
        self,
        model: str,
        engine: Engine,
        tokenizer: Tokenizer,
        chat: Chat,
        recommended: Sampling,
        take_ticket: Callable[[], Ticket] | None = None,
    ) -> None:
        """`take_ticket` queues for a model that shares the cards with others."""
        self.model, self.engine, self.tokenizer = model, engine, tokenizer
        self.created = int(time.time())
        self.meter = Meter(engine)
        self.defaults, self.template, self.traits = Defaults(), chat.source, chat.traits
        self._chat, self._recommended, self._take_ticket = chat, recommended, take_ticket
        self._warn_once = cache(engine.log.warning)
        self._max_prompt = engine.plan.context_length - 1
        # A grammar may queue for its trial, and a count may be far longer than any prompt.
        self._plain_lane, self._grammar_lane, self._counting_lane = Lane(), Lane(), Lane()
        vision = engine.plan.models.vision
        self._albums = AlbumMaker(vision.framing if vision else None)
        pooling = engine.plan.target.pooling
        self.profile = Profile.of(engine.plan.models)
        self._embedder = pooling and Embedder(engine, pooling, tokenizer, self.meter, take_ticket)

    @property
    def sampling(self) -> Sampling:
        """For a request that sets none."""
        return overridden(self._recommended, self.defaults)

    def preset(self, model: str, defaults: Defaults) -> Self:
        """The same loaded model under another name, with other defaults."""
        preset = copy.copy(self)
        preset.model, preset.defaults = model, defaults
        return preset

    def close(self) -> None:
        self._chat.close()

    async def wake(self) -> None:
        if not self._take_ticket:
            return await self.engine.wake()
        ticket = self._take_ticket()
        try:
            await ticket.wait()
            return await self.engine.wake()  # it may have dozed off while it kept its place
        finally:
            ticket.release()

    def embedder(self, purpose: Purpose) -> Embedder:
        self._require(purpose)
        assert self._embedder
        return self._embedder

    async def chat(self, protocol: str, conversation: Conversation, settings: Settings) -> Reply:
        self._require("generating text")
        conversation = self.defaults.fill(conversation)
        lane = self._grammar_lane if conversation.promises_a_form else self._plain_lane
        prompt = await lane.run(conversation, lambda: self._prepare(conversation, self._max_prompt))

        def readers() -> tuple[Detokenizer, ReplyParser]:
            return prompt.detokenizer(settings.stop), prompt.parser()

        job = _Job(prompt.tokens, prompt.branch_points, prompt.constraint, readers, prompt.budget, prompt.images)
        return await self._start(protocol, [job], settings)

    async def complete(
        self, protocol: str, prompts: Sequence[str | list[int]], output_format: OutputFormat | None, settings: Settings
    ) -> Reply:
        self._require("generating text")
        if len(prompts) * settings.n > MAX_CHOICES:
            raise UserError(f"One request may ask for at most {MAX_CHOICES} completions. Send several requests.")

        def prepare() -> list[_Job]:
            readers = partial(self._text_readers, settings)
            constraint = self._chat.constrain(output_format) if output_format else None
            return [_Job(self._prompt_tokens(prompt), [], constraint, readers) for prompt in prompts]

        jobs = await (self._grammar_lane if output_format else self._plain_lane).run(prompts, prepare)
        return await self._start(protocol, jobs, settings)

    async def infill(
        self, protocol: str, gap: Gap, settings: Settings, output_format: OutputFormat | None = None
    ) -> tuple[Reply, bool]:
        """Editors send all that they have, so the prompt is cut to fit. Also returns whether it was."""
        self._require("generating text")
        context = self.engine.plan.context_length
        room = context - max(settings.token_limit(int(MIDDLE_SHARE * context)), 1)

        def prepare() -> tuple[_Job, bool]:
            constraint = self._chat.constrain(output_format) if output_format else None
            tokens, branch_points, is_truncated = infill_prompt(self.tokenizer, gap, room)
            readers = partial(self._text_readers, settings)
            return _Job(self._prompt_tokens(tokens), branch_points, constraint, readers), is_truncated

        job, is_truncated = await (self._grammar_lane if output_format else self._plain_lane).run(gap, prepare)
        return await self._start(protocol, [job], settings), is_truncated

    async def render(self, conversation: Conversation) -> list[int]:
        return await self._counting_lane.run(
            conversation, lambda: self._prepare(self.defaults.fill(conversation), MAX_COUNTED_TOKENS).tokens
        )

    async def tokenize(self, text: str, *, add_bos: bool) -> list[int]:
        return await self._counting_lane.run(
            text, lambda: self.tokenizer.encode(text, add_bos=add_bos, limit=MAX_COUNTED_TOKENS)
        )

    async def detokenize(self, tokens: list[int]) -> str:
        return await self._counting_lane.run(tokens, lambda: self.tokenizer.decode(tokens))

    def _require(self, purpose: Purpose) -> None:
        if purpose != (own := self.profile.purpose):
            raise UserError(f"{self.model} is a model for {own}, at {ROUTES[own]}, and not for {purpose}.")

    def _prepare(self, conversation: Conversation, limit: int) -> Prompt:
        if conversation.tools and conversation.tool_choice.mode == "auto" and not self.traits.dialect:
            self._warn_once(NO_TOOLS)  # no refusal, since Open WebUI offers its own in every chat
            conversation = replace(conversation, tool_choice=ToolChoice("none"))
        conversation, album = self._albums.take(conversation, limit)
        return self._chat.prepare(conversation, limit, album)

    def _text_readers(self, settings: Settings) -> tuple[Detokenizer, None]:
        return Detokenizer(self.tokenizer, settings.stop), None

    def _prompt_tokens(self, prompt: str | list[int]) -> list[int]:
        tokens = self.tokenizer.encode(prompt, limit=self._max_prompt) if isinstance(prompt, str) else prompt
        if not tokens:
            raise UserError("The prompt is empty. Give the model something to continue.")
        if len(tokens) > self._max_prompt:
            raise PromptTooLong(len(tokens), self._max_prompt)
        if min(tokens) < 0 or max(tokens) >= self.tokenizer.n_vocab:
            raise UserError(f"The prompt has an unknown token: ids run from 0 to {self.tokenizer.n_vocab - 1}.")
        return tokens

    async def _start(self, protocol: str, jobs: list[_Job], settings: Settings) -> Reply:
        samplings = settings.samplings(self.sampling, self.tokenizer.n_vocab)
        end_tokens = [] if settings.fields.ignore_eos else self.tokenizer.end_tokens
        reply = Reply(sum(len(job.tokens) for job in jobs), settings.n, self.meter.close)
        if self.engine.state == "asleep" and not self._take_ticket:
            await self.engine.wake()  # now, while a failure can still be a 503 and not the end of a stream
        try:
            for job in jobs:
                limit = settings.token_limit(self.engine.plan.context_length - len(job.tokens))
                for sampling in samplings:
                    readers = job.readers()
                    submit = Submit(
                        id=0,  # the engine numbers it
                        prompt=job.tokens,
                        max_tokens=limit,
                        sampling=sampling,
                        end_tokens=end_tokens,
                        constraint=job.constraint,
                        branch_points=job.branch_points,
                        scores=settings.scores,
                        images=list(job.images),
                    )
                    start = partial(self._generate, submit, job.budget, settings.idle_seconds)
                    source = QueuedGeneration(self._take_ticket(), start) if self._take_ticket else start()
                    reply.add(source, job.tokens, *readers)
        except Exception:
            reply.close()
            raise
        self.meter.open(reply, protocol)
        return reply

    def _generate(
        self, submit: Submit, budget: ThinkingBudget | None, idle_seconds: float | None
    ) -> Generation | BudgetedGeneration:
        self.engine.keep_awake(idle_seconds)
        return BudgetedGeneration(self.engine, submit, budget) if budget else self.engine.generate(submit)
