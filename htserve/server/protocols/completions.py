"""OpenAI's text completions."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from htserve.errors import UserError
from htserve.messages import Logprobs
from htserve.server.intake import read_body
from htserve.server.models import Offered
from htserve.server.protocols.common import LOWEST_LOGPROB, Texts, TopLogprobs, each_text
from htserve.server.protocols.completion_parts import CompletionFields, CompletionFrames
from htserve.server.reply import Delta, Reply
from htserve.server.schema import takes
from htserve.server.service import Service
from htserve.server.settings import TokenLimit
from htserve.server.wire import answer
from htserve.text.infill import Gap

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


class CompletionRequest(CompletionFields, kw_only=True):
    prompt: Texts
    max_tokens: TokenLimit | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: Annotated[str, Meta(description="The text after the gap that the model is to fill.")] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def prompts(self) -> list[str | list[int]]:
        return each_text(self.prompt)

    def gap(self) -> Gap:
        prefix, *others = self.prompts()
        if others or not isinstance(prefix, str) or self.echo:
            raise UserError("suffix goes with one prompt, as text, and without echo.")
        return Gap(prefix, self.suffix)


@router.post("/v1/completions", openapi_extra=takes(CompletionRequest))
async def completions(request: Request, models: Offered) -> Response:
    body = await read_body(request, CompletionRequest)
    service = await models.service(body.model)
    max_tokens = DEFAULT_MAX_TOKENS if body.max_tokens is None and body.n_predict is None else body.max_tokens
    settings = body.settings(max_tokens, body.logprobs, echo=body.echo)
    if body.suffix:
        reply, _ = await service.infill("completions", body.gap(), settings, body.output_format())
    else:
        reply = await service.complete("completions", body.prompts(), body.output_format(), settings)
    return await answer(reply, CompletionWriter(reply, body, service), stream=body.stream)


class CompletionWriter(CompletionFrames):
    def __init__(self, reply: Reply, body: CompletionRequest, service: Service) -> None:
        super().__init__(reply, body, {"id": f"cmpl-{reply.id}", "object": "text_completion", "model": service.model})
        self._body, self._tokenizer = body, service.tokenizer
        self._offsets: Counter[int] = Counter()  # the characters of each choice's tokens so far

    def whole(self) -> object:
        return self.document([self._choice(choice.whole()) for choice in self._reply.choices])

    def step(self, delta: Delta) -> bytes:
        return self.chunk(self._choice(delta))

    def _choice(self, delta: Delta) -> dict[str, Any]:
        body, index, text = self._body, delta.choice.index, delta.text
        if body.echo and delta.first:
            prompt = body.prompts()[index // body.n]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
        logprobs = None if body.logprobs is None else self._logprobs(delta)
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}
        return choice | {"token_ids": delta.tokens} if body.return_token_ids else choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        """An echo starts with the prompt's. Its first token follows nothing, and so has none."""
        echoes = self._body.echo and delta.first
        tokens = delta.choice.prompt + delta.tokens if echoes else delta.tokens
        steps = [None, *delta.choice.scores, *delta.logprobs] if echoes else delta.logprobs
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[delta.choice.index])
            self._offsets[delta.choice.index] += len(self._tokenizer.token_bytes(token).decode(errors="replace"))
        return {
            "tokens": [self._key(token) for token in tokens],
            "token_logprobs": [step and max(LOWEST_LOGPROB, step.chosen) for step in steps],
            "top_logprobs": [step and self._top(token, step) for token, step in zip(tokens, steps, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, step: Logprobs) -> dict[str, float]:
        return {self._key(top): max(LOWEST_LOGPROB, logprob) for top, logprob in [*step.top, (token, step.chosen)]}

    def _key(self, token: int) -> str:
        """Part of a character is spelled in escapes, so that two such tokens do not share a key."""
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")
