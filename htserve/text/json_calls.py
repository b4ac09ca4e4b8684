"""Reads calls and arguments that are written as JSON, or nearly, as Gemma 4 writes it.

Slips that have one reading are forgiven: single quotes, bare keys, a comma or a last brace too many or too few. Any
other, such as a quote that was not escaped, leaves the call unfinished.
"""

import re
from collections.abc import Callable, Sequence

from htserve.text.calls import CallWriter
from htserve.text.notations import RAW_QUOTE
from htserve.text.scanner import Reads, Scanner
from htserve.text.values import as_json, is_json, json_string, mended_json

_QUOTES = ('"', "'", RAW_QUOTE)
_PLAIN = re.compile(r"""[^"'<\[\]{}]*""")
_SCALAR = re.compile(r"""[^\s,"'<\[\]{}]*""")
_WORD = re.compile(r"[\w.$@-]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", '"': '"'}
_ARGUMENTS_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("type", "id")


def read_json_call(scanner: Scanner, call: CallWriter, ends: Sequence[str], *, is_marked: bool) -> Reads[bool]:
    """Reads an object with a name and arguments, in either order. False unless it is a whole call.

    `ends` is the markup that may follow it. Unless markup before it says that it is a call, as `is_marked` tells, an
    object with nothing but a name has to name an offered tool.
    """
    if not (yield from scanner.expect("{")):
        return False
    name, arguments_at = "", None
    while (key := (yield from _read_key(scanner))) is not None:
        if key == "name" and (quote := (yield from scanner.expect(*_QUOTES))):
            name = yield from _read_string(scanner, quote)
            if scanner.ran_out:
                return False
        elif key in _ARGUMENTS_KEYS and name:
            return call.start(name) and (yield from read_json_arguments(scanner, call, ends))
        elif key in _ARGUMENTS_KEYS or key in _IDLE_KEYS:
            arguments_at = scanner.at if key in _ARGUMENTS_KEYS else arguments_at
            yield from _read_value(scanner)
        else:
            break
        yield from scanner.expect(",")

    if key is not None or not (yield from _closes(scanner, ends) if arguments_at else scanner.expect("}")):
        if is_marked and call.offers(name) and not scanner.ran_out:
            call.start(name)  # and leaves it unfinished, which tells the client more than its markup would as text
        return False
    if not ((is_marked or arguments_at is not None or call.offers(name)) and call.start(name)):
        return False
    is_whole = True
    if arguments_at is not None:
        end, scanner.at = scanner.at, arguments_at
        is_whole = yield from _read_arguments(scanner, call, ends)
        scanner.at = end
    return call.finish(is_whole=is_whole and (yield from _read_tail(scanner, call)))


def read_json_arguments(scanner: Scanner, call: CallWriter, ends: Sequence[str]) -> Reads[bool]:
    """Reads the arguments of a call that has started, and finishes it. False unless it is whole."""
    is_whole = yield from _read_arguments(scanner, call, ends)
    return call.finish(is_whole=is_whole and (yield from _read_tail(scanner, call)))


def _read_arguments(scanner: Scanner, call: CallWriter, ends: Sequence[str]) -> Reads[bool]:
    opener = yield from scanner.expect("{", '"', "null", "[]")
    if opener == '"':
        text = yield from _read_string(scanner, opener)
        return not scanner.ran_out and (yield from _read_quoted_arguments(text, call))
    if opener != "{":
        return bool(opener)
    has_comma = False
    while (key := (yield from _read_key(scanner))) is not None:
        if key in call.keys or not (yield from _read_argument(scanner, call, key)):
            return False
        has_comma = bool((yield from scanner.expect(",")))
        if not (has_comma or (yield from scanner.sees('"'))):
            break
    if has_comma or not call.keys:  # more was to come, so only the brace says that nothing did
        return bool((yield from scanner.expect("}")))
    return (yield from _closes(scanner, ends))


def _read_quoted_arguments(text: str, call: CallWriter) -> Reads[bool]:
    """A string in the place of the arguments holds their object, or else the tool's only argument."""
    if text.lstrip().startswith("{"):
        inner = Scanner(text, ended=True)
        return (yield from _read_arguments(inner, call, ())) and (yield from inner.at_end_of_turn())
    if text and len(call.declared) == 1:
        types = call.key(*call.declared)
        call.write(as_json(text, types))
        return True
    return not text


def _read_argument(scanner: Scanner, call: CallWriter, key: str) -> Reads[bool]:
    types = call.key(key)
    quote = yield from scanner.expect(*_QUOTES)
    if quote and ("string" in types or not types):
        call.write('"')
        if is_closed := (yield from _stream_string(scanner, quote, call.write_in_string)):
            call.write('"')
        return is_closed

    value: str | None
    if quote:  # small models put numbers and lists in quotes
        value = as_json((yield from _read_string(scanner, quote)), types)
    elif (text := (yield from _read_value(scanner))).startswith(("[", "{")):
        value = text if is_json(text) else mended_json(text)
        value = value and (json_string(text) if types == {"string"} else value)
    else:
        value = text and as_json(text, set() if text == "null" else types)
    if scanner.ran_out or not value:
        return False
    call.write(value)
    return True


def _read_tail(scanner: Scanner, call: CallWriter) -> Reads[bool]:
    """Reads what follows the arguments: more keys, and any number of braces. False if the arguments ended too soon."""
    while True:
        start = scanner.at
        if (yield from scanner.expect("}")):
            continue
        if not (yield from scanner.accept(",")) or (key := (yield from _read_key(scanner))) is None:
            scanner.at = start
            return not (yield from scanner.accept(*_QUOTES))  # else that brace was inside a string
        if key in _IDLE_KEYS or key in call.keys or key not in call.declared:
            yield from _read_value(scanner)
        elif not (yield from _read_argument(scanner, call, key)):
            return False


def _closes(scanner: Scanner, ends: Sequence[str]) -> Reads[bool]:
    """Reads an object's last brace. One that was forgotten does no harm if the call ends here."""
    if (yield from scanner.expect("}")) or (yield from scanner.sees(*ends)):
        return True
    return (yield from scanner.at_end_of_turn())


def _read_key(scanner: Scanner) -> Reads[str | None]:
    """Reads a key and its colon, or else nothing."""
    start = scanner.at
    quote = yield from scanner.expect(*_QUOTES)
    key = yield from _read_string(scanner, quote) if quote else scanner.run(_WORD)
    if (quote or key) and (yield from scanner.expect(":")):
        return key
    scanner.at = start
    return None


def _read_value(scanner: Scanner) -> Reads[str]:
    """The text of the next value, going by its brackets and quotes alone."""
    yield from scanner.blanks()
    start, depth = scanner.at, 0
    while token := (yield from scanner.accept(*_QUOTES, *("[{]}" if depth else "[{"))):
        if token in _QUOTES:
            yield from _read_string(scanner, token)
        else:
            depth += 1 if token in "[{" else -1
        if not depth:
            return scanner.text[start : scanner.at]
        yield from scanner.run(_PLAIN)
    yield from scanner.run(_SCALAR)
    return scanner.text[start : scanner.at]


def _read_string(scanner: Scanner, quote: str) -> Reads[str]:
    """The rest of a string whose opening quote has been read."""
    parts: list[str] = []
    yield from _stream_string(scanner, quote, parts.append)
    return "".join(parts)


def _stream_string(scanner: Scanner, quote: str, sink: Callable[[str], None]) -> Reads[bool]:
    """Forgives raw line breaks, and takes an unknown escape, as in a regex or a Windows path, as it is written."""
    needles = (quote,) if quote == RAW_QUOTE else (quote, "\\")
    while (token := (yield from scanner.until(needles, sink))) == "\\":
        if letter := (yield from scanner.accept(*_ESCAPES, quote)):
            sink(_ESCAPES.get(letter, letter))
            continue
        units = ""
        scanner.at -= 1
        while unit := (yield from _read_code_unit(scanner)):
            units += unit
        if units:
            sink(bytes.fromhex(units).decode("utf-16-be", "replace"))
        else:
            scanner.at += 1
            sink("\\")
    scanner.ran_out |= not token
    return bool(token)


def _read_code_unit(scanner: Scanner) -> Reads[str]:
    """The four digits of a `\\u` escape, if one comes next."""
    start = scanner.at
    digits = (yield from scanner.run(_HEX))[:4] if (yield from scanner.accept("\\u")) else ""
    scanner.at = start + 6 if len(digits) == 4 else start
    return digits if len(digits) == 4 else ""
