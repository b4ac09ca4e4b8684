"""A model's chat template: untrusted Jinja, run in a sandbox that offers what transformers offers."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from htserve.errors import UserError
from htserve.text.quoting import GUARD, unquote

Turn = dict[str, Any]  # a message as templates read it


class Template:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` are variables such as `bos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(token_names, raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise UserError(f"the chat template is not valid Jinja ({error}); give one with --chat-template") from None

    def render(
        self, turns: list[Turn], tools: list[dict[str, Any]] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt for the reply to `turns`. Its users' strings must have been quoted."""
        own = {"messages": turns, "tools": tools or None, "add_generation_prompt": True}
        try:
            return self._template.render({**(variables or {}), **own})
        except Exception as error:  # a template can fail in any way that Python can
            reason = unquote(str(error))[:400]
            raise UserError(f"the model's chat template cannot take this conversation: {reason}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it keeps the order of keys and does not escape HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    for bracket in "<[" if ensure_ascii else "":
        text = text.replace(f"{bracket}\\u{ord(GUARD):04x}", bracket + GUARD)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
