"""What OpenAI's chat and text completions share: the fields of a request, and the frames around a reply."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.server.errors import ApiError
from htserve.server.protocols.common import Format
from htserve.server.reply import Reply
from htserve.server.service import MAX_CHOICES
from htserve.server.settings import SamplingFields, Settings, Stop, Stops, stop_strings
from htserve.server.wire import COMMENT, event
from htserve.text.conversation import Grammar, JsonSchema, OutputFormat, Regex

DONE = b"data: [DONE]\n\n"


class SchemaSpec(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Format):
    json_schema: SchemaSpec | None = None

    def parsed(self) -> JsonSchema | None:
        nested = self.json_schema.schema if self.json_schema else None
        return Format(self.type, self.schema if nested is None else nested).parsed()


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionFields(SamplingFields, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Stops = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None
    grammar: Annotated[str, Meta(description="Lark or GBNF.")] | None = None

    def settings(self, max_tokens: int | None, top_logprobs: int | None, *, echo: bool = False) -> Settings:
        stops, scores, least = stop_strings(self.stop), echo and top_logprobs is not None, 0 if echo else 1
        return Settings(self, max_tokens, stops, self.n, top_logprobs, scores=scores, least_tokens=least)

    def output_format(self) -> OutputFormat | None:
        formats: list[OutputFormat | None] = [
            self.response_format.parsed() if self.response_format else None,
            Regex(self.regex) if self.regex else None,
            Grammar(self.grammar) if self.grammar else None,
        ]
        given = [format for format in formats if format]
        if len(given) > 1:
            raise UserError("Give only one of response_format, regex and grammar.")
        return given[0] if given else None


class CompletionFrames:
    """The envelope around the choices of a chat or text completion, whole or streamed."""

    def __init__(self, reply: Reply, body: CompletionFields, head: dict[str, Any]) -> None:
        self._reply, self._head = reply, head | {"created": reply.created}
        self._include_usage = body.stream_options and body.stream_options.include_usage

    def document(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        reply = self._reply
        usage = {
            "prompt_tokens": reply.n_prompt,
            "completion_tokens": reply.n_generated,
            "total_tokens": reply.n_prompt + reply.n_generated,
            "prompt_tokens_details": {"cached_tokens": reply.n_cached},
        }
        return self._head | {"choices": choices, "usage": usage, "timings": timings(reply)}

    def begin(self) -> bytes:
        return b""

    def pulse(self) -> bytes:
        return COMMENT

    def chunk(self, choice: dict[str, Any]) -> bytes:
        ending = {"timings": timings(self._reply)} if choice["finish_reason"] else {}
        return event(self._head | {"choices": [choice]} | ending)

    def end(self) -> bytes:
        return (event(self.document([])) if self._include_usage else b"") + DONE

    def fail(self, error: ApiError) -> bytes:
        return event(error.for_openai()) + DONE


def timings(reply: Reply) -> dict[str, float]:
    """llama-server's, from which its clients show the speed."""
    n_read, n_written = reply.n_prompt - reply.n_cached, reply.n_generated
    n_later = max(n_written - 1, 0)  # the first token ends the prompt
    reading = _phase("prompt", n_read, n_read, reply.prompt_seconds)
    writing = _phase("predicted", n_written, n_later, reply.decode_seconds)
    return {"cache_n": reply.n_cached} | reading | writing


def _phase(name: str, n_tokens: int, n_timed: int, seconds: float) -> dict[str, float]:
    rate = n_timed / seconds if seconds else 0.0
    figures = {"n": n_tokens, "ms": 1000 * seconds, "per_second": rate, "per_token_ms": 1000 / rate if rate else 0.0}
    return {f"{name}_{key}": value for key, value in figures.items()}
