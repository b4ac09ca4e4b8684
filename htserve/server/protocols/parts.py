"""Reads the parts of a history, in any protocol's spelling.

Clients send all of a history again with every turn, so a part that failed one request would fail the rest of the chat.
The protocols also gain kinds of parts every few months. So a part is read by the keys that it has, and one without
any text becomes a note. An image stays in its message's text as an attachment, which `text/album.py` takes out.
"""

from typing import Annotated, Any

from msgspec import Meta, json

from htserve.errors import UserError
from htserve.text.attachments import attach, note

Part = Annotated[dict[str, Any], Meta(description="Of any type. One that holds no text becomes a note.")]

THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
IMAGE_PARTS = ("image", "image_url", "input_image", "computer_screenshot")
TEXT_KEYS = ("text", "refusal", "content", "output", "stdout", "stderr", "logs", "current_time", "tool_name")
LABEL_KEYS = ("title", "filename", "context")  # worth showing beside a text, but none by themselves


def content_of(content: Any) -> str:
    """What a message says and shows."""
    return text_of(content, attaches=True)


def text_of(content: Any, *, attaches: bool = False) -> str:
    """Of a string, a part or a list of them, without thoughts."""
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "\n".join(filter(None, (text_of(part, attaches=attaches) for part in content)))
        case {"type": kind} if kind in THOUGHT_PARTS:
            return ""
        case {"type": str(kind)} if attaches and kind in IMAGE_PARTS:
            return attach(kind, _image_source(content))
        case {"type": kind}:
            body = _body(content)
            labels = [content.get(key) for key in LABEL_KEYS]
            return text_of([*labels, note(kind) if body is None else body], attaches=attaches)
        case {"text": str(text)}:
            return text
    return json_text(content)


def thought_of(content: str | list[Part] | None) -> str:
    thoughts = [part for part in content if part.get("type") in THOUGHT_PARTS] if isinstance(content, list) else []
    return "".join(text_of(part.get("thinking") or part.get("text")) for part in thoughts)


def refuse_unreadable(content: Any) -> None:
    """For the message that a person has just written, who would rather hear of it than have it ignored."""
    for part in content if isinstance(content, list) else []:
        is_bare = isinstance(part, dict) and _body(part) is None
        if is_bare and (kind := part.get("type")) not in (*THOUGHT_PARTS, *IMAGE_PARTS, "tool_result"):
            raise UserError(f"This server reads no audio, video or files. Remove the {kind!r} part.")


def json_text(value: Any) -> str:
    """A past call's arguments come as JSON text or as a value, whichever the protocol asks for."""
    return value if isinstance(value, str) else json.encode(value).decode()


def _image_source(part: Part) -> str:
    """OpenAI's two spellings, Anthropic's and MCP's. An id of an uploaded file leaves nothing."""
    match part.get("image_url") or part.get("source") or part:
        case str(source) | {"data": str(source)} | {"url": str(source)}:
            return source
    return ""


def _body(part: Part) -> list[Any] | None:
    """What holds the part's text, or None if nothing does."""
    match part:
        case {"source": {"type": "text", "data": text} | {"type": "content", "content": text}}:  # a document
            return [text]
        case {"error_code": code}:
            return [f"Error: {code}"]
    texts = [part[key] for key in TEXT_KEYS if part.get(key) is not None]
    return texts if texts or str(part.get("type")).endswith("text") else None
