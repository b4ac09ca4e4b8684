"""Refusals, and the envelope that each protocol puts them in."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from htserve.engine import QueueFull, Unavailable
from htserve.errors import UserError
from htserve.text.tokenizer import PromptTooLong

MESSAGES_PATH, RESPONSES_PATH, OLLAMA_PATH = "/v1/messages", "/v1/responses", "/api"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}

log = logging.getLogger("htserve")


class ApiError(UserError):
    """A refusal with its HTTP status."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.type = ERROR_TYPES.get(status, "invalid_request_error")

    def for_openai(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.type, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self.type, "message": str(self)}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": str(self)}

    def response(self, path: str, headers: dict[str, str] | None = None) -> JSONResponse:
        log.info("%.100r refused with %d: %.300r", path, self.status, str(self))
        envelopes = {MESSAGES_PATH: self.for_anthropic, f"{OLLAMA_PATH}/": self.for_ollama, "": self.for_openai}
        body = next(envelope() for start, envelope in envelopes.items() if path.startswith(start))
        retry = {"Retry-After": "2"} if self.status in (429, 503) else {}
        return JSONResponse(body, self.status, retry | (headers or {}))


def api_error(error: Exception, path: str) -> ApiError:
    """What the client of `path` is told of an exception."""
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return _overflow(error.n_tokens, error.limit, path)
        case UserError():
            return ApiError(400, str(error))
        case QueueFull():
            return ApiError(429, str(error), code="queue_full")
        case Unavailable():
            return ApiError(503, str(error))
    return ApiError(500, "htserve failed on this request. The server's log has the details.")


def _overflow(n_tokens: int, limit: int, path: str) -> ApiError:
    """Agents match each protocol's own words, or this code, to decide that it is time to compact the conversation."""
    if path.startswith(MESSAGES_PATH):
        return ApiError(400, f"prompt is too long: {n_tokens} tokens > {limit} maximum")
    if path == RESPONSES_PATH:
        message = f"Your input exceeds the context window of this model: it has {n_tokens} tokens, and {limit} fit."
        return ApiError(400, message, code="context_length_exceeded", param="input")
    param = "messages" if "chat" in path else "prompt"
    message = (
        f"This model's maximum context length is {limit + 1} tokens. However, your {param} resulted in {n_tokens} "
        f"tokens, which leaves no room for a reply. Please reduce the length of the {param}."
    )
    return ApiError(400, message, code="context_length_exceeded", param=param)
