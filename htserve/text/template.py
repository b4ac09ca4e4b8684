"""A model's chat template: untrusted Jinja, run in a sandbox that offers what transformers offers."""

import io
import json
import threading
import time
from collections.abc import Iterable, Mapping, Sized
from contextlib import closing, suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from htserve.errors import UserError
from htserve.text.quoting import GUARD, unquote

Turn = dict[str, Any]  # a message as templates read it

TEMPLATE_KEY, TOOLS_TEMPLATE_KEY = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
MAX_RENDER_SECONDS = 20
QUICK_SECONDS = 0.5  # slower renders take turns, since each thread that spins keeps the GIL from all other work
MAX_PROMPT_CHARS = 1 << 26  # twice what the largest request can become by quoting
MAX_PRODUCT_SIZE = 1 << 20
_PACE = "render pace"  # no template can spell a name with a space, or so assign to it
_PROBE = "probe_question"
_REPEATING = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)  # every loop and recursion passes through one


class Template:
    """Safe to share between threads."""

    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` are variables such as `bos_token`."""
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters.update(tojson=_to_json, check_pace=_check_pace)
        environment.globals.update(token_names, raise_exception=_raise_exception, strftime_now=_strftime_now)
        self._slow_turn, self._closed = threading.Lock(), threading.Event()
        try:
            self._template = environment.from_string(_with_pace_checks(environment, source))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            fault = f"line {error.lineno}: {error.message}" if isinstance(error, jinja2.TemplateSyntaxError) else error
            raise UserError(f"the chat template is not valid Jinja ({fault}); give one with --chat-template") from None
        self._wants_parts = False
        if not self._shows(_PROBE):
            self._wants_parts = self._shows([{"type": "text", "text": _PROBE}])

    def render(
        self, turns: list[Turn], tools: list[dict[str, Any]] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt for the reply to `turns`. Its users' strings must have been quoted."""
        turns = list(map(_in_parts, turns)) if self._wants_parts else turns
        own = {"messages": list(turns), "tools": list(tools) if tools else None, "add_generation_prompt": True}
        try:
            with closing(_Pace(self._slow_turn, self._closed)) as pace:
                return _joined(self._template.generate({**(variables or {}), **own, _PACE: pace}))
        except Exception as error:  # a template can fail in any way that Python can
            reason = unquote(str(error))[:400]
            raise UserError(f"the model's chat template cannot take this conversation: {reason}") from None

    def close(self) -> None:
        """Fails the renders that are running, so that a server that is stopping need not wait for them."""
        self._closed.set()

    def _shows(self, content: object) -> bool:
        with suppress(UserError):
            return _PROBE in self.render([{"role": "user", "content": content}])
        return False


def _in_parts(turn: Turn) -> Turn:
    """SmolVLM's template, for one, shows nothing of a plain string."""
    is_plain = isinstance(turn["content"], str)
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if is_plain else turn


class _Sandbox(ImmutableSandboxedEnvironment):
    """Sizes up a product or a power first: it is one step, which no check of the pace could interrupt."""

    intercepted_binops = frozenset({"*", "**"})  # which also keeps the compiler from folding them as constants

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _size_of_result(left, operator, right) > MAX_PRODUCT_SIZE:
            raise OverflowError(f"its {operator} would make over {MAX_PRODUCT_SIZE:,} characters, items or bits")
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue. Every list that a template can reach is its request's own copy."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _size_of_result(left: Any, operator: str, right: Any) -> int:
    match left, operator, right:
        case int(base), "**", int(exponent):
            return base.bit_length() * exponent
        case int(one), "*", int(other):
            return one.bit_length() + other.bit_length()
        case (Sized() as items, "*", int(count)) | (int(count), "*", Sized() as items):
            return len(items) * count
    return 0


class _Pace:
    """Holds one render to its time."""

    def __init__(self, slow_turn: threading.Lock, closed: threading.Event) -> None:
        self._slow_turn, self._closed = slow_turn, closed
        self._start, self._has_turn = time.monotonic(), False

    def check(self) -> None:
        seconds = time.monotonic() - self._start
        if self._closed.is_set():
            raise TimeoutError("the server is shutting down")
        if seconds > MAX_RENDER_SECONDS:
            raise TimeoutError(f"it has not finished within {MAX_RENDER_SECONDS} seconds")
        if seconds > QUICK_SECONDS and not self._has_turn:
            self._has_turn = self._slow_turn.acquire(timeout=MAX_RENDER_SECONDS - seconds)

    def close(self) -> None:
        if self._has_turn:
            self._slow_turn.release()


@jinja2.pass_context
def _check_pace(context: Context, _: None) -> None:
    context[_PACE].check()


def _with_pace_checks(environment: jinja2.Environment, source: str) -> nodes.Template:
    """A thread cannot be stopped from outside, so each body that can run again and again starts with a check."""
    tree = environment.parse(source)
    for node in list(tree.find_all(_REPEATING)):
        assert isinstance(node, _REPEATING)
        check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_pace", [], [], None, None))
        node.body.insert(0, check.set_lineno(node.lineno).set_environment(environment))
    return tree


def _joined(pieces: Iterable[str]) -> str:
    prompt = io.StringIO()
    for piece in pieces:
        if prompt.tell() + len(piece) > MAX_PROMPT_CHARS:
            raise OverflowError(f"it writes more than {MAX_PROMPT_CHARS:,} characters")
        prompt.write(piece)
    return prompt.getvalue()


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
