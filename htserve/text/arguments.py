"""Reads a call's arguments as the model writes them, and streams them as JSON that is typed by the tool's schema.

A string goes out while it is being written. Any other value is held until it ends, so that what goes out is valid.
"""

import re
from collections.abc import Callable, Mapping

import msgspec

from htserve.text.conversation import ArgumentsDelta, CallStart, Event
from htserve.text.scanner import Reads, Scanner
from htserve.text.schemas import Schema, argument_types, as_json, json_string

NAME = re.compile(r"[^<>\[\n]*")
_PLAIN = re.compile(r'[^"\[\]{}]*')
_SCALAR = re.compile(r'[^\s,"<\[\]{}]*')
_HEX = re.compile(r"[0-9a-fA-F]*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "\\": "\\", "/": "/"}


class CallWriter:
    """Turns what a dialect reads into events."""

    def __init__(self, schemas: Mapping[str, Schema], emit: Callable[[Event], None]) -> None:
        self.n_calls = 0
        self._schemas = schemas
        self._emit = emit
        self._schema: Schema = {}
        self._n_keys = 0

    def start(self, name: str) -> bool:
        """False if no such tool was offered."""
        if name not in self._schemas:
            return False
        self.n_calls += 1
        self._schema, self._n_keys = self._schemas[name], 0
        self._emit(CallStart(name))
        return True

    def key(self, key: str) -> set[str]:
        """Begins an argument, and returns the types that it may have."""
        self.write(f"{', ' if self._n_keys else '{'}{json_string(key)}: ")
        self._n_keys += 1
        return argument_types(self._schema, key)

    def write(self, json: str) -> None:
        self._emit(ArgumentsDelta(json))

    def write_in_string(self, text: str) -> None:
        self.write(json_string(text)[1:-1])

    def close(self) -> None:
        self.write("}" if self._n_keys else "{}")


def read_xml_arguments(scanner: Scanner, call: CallWriter) -> Reads[bool]:
    """Reads `<parameter=KEY>VALUE</parameter>` until `</function>`. False if the call does not end that way."""
    while (tag := (yield from scanner.expect("<parameter=", "</function>"))) == "<parameter=":
        key = yield from scanner.run(NAME)
        if not (yield from scanner.accept(">")):
            break
        yield from scanner.accept("\n")
        types = call.key(key.strip())
        if types == {"string"}:
            call.write('"')
            if not (yield from _read_xml_value(scanner, call.write_in_string)):
                return False
            call.write('"')
        else:
            parts: list[str] = []
            if not (yield from _read_xml_value(scanner, parts.append)):
                return False
            call.write(as_json("".join(parts), types))
    return _finish(scanner, call, well_formed=tag == "</function>")


def _read_xml_value(scanner: Scanner, sink: Callable[[str], None]) -> Reads[bool]:
    """A closing tag ends the value only if the call goes on after it: the value may be a file about such tags."""
    unclosed = "\n</function>\n</tool_call>"
    while tag := (yield from scanner.until(("\n</parameter>", "</parameter>", unclosed), sink)):
        if tag == unclosed:
            scanner.at -= len(tag)
            return True
        after = scanner.at
        goes_on = yield from scanner.expect("<parameter=", "</function>", "</tool_call>")
        scanner.at = after
        if goes_on or scanner.ran_out:
            return True
        sink(tag)
    return False


def read_json_arguments(scanner: Scanner, call: CallWriter) -> Reads[bool]:
    """Reads an object, or a string that holds one. False if it does not end as it should."""
    opener = yield from scanner.expect("{", '"', "null")
    if opener == '"':
        inner = Scanner()
        inner.text, inner.ended = (yield from read_json_string(scanner)), True
        if scanner.ran_out:
            return False
        if inner.text.lstrip().startswith("{") and _is_json(inner.text):
            return (yield from read_json_arguments(inner, call))
    if opener != "{":
        return _finish(scanner, call, well_formed=opener == "null")

    while (token := (yield from scanner.expect('"', "}"))) == '"':
        key = yield from read_json_string(scanner)
        if not (yield from scanner.expect(":")):
            break
        if not (yield from _read_json_argument(scanner, call, call.key(key))):
            return False
        yield from scanner.expect(",")
    return _finish(scanner, call, well_formed=token == "}")


def _read_json_argument(scanner: Scanner, call: CallWriter, types: set[str]) -> Reads[bool]:
    if not (yield from scanner.expect('"')):
        text = yield from read_json_value(scanner)
    elif types and "string" not in types:  # small models put numbers and lists in quotes
        text = yield from read_json_string(scanner)
    else:
        call.write('"')
        if is_closed := (yield from _stream_json_string(scanner, call.write_in_string)):
            call.write('"')
        return is_closed
    if not scanner.ran_out:
        call.write(as_json(text, set() if text == "null" else types))
    return not scanner.ran_out


def read_json_value(scanner: Scanner) -> Reads[str]:
    """The text of the next value, going by its brackets and quotes alone."""
    yield from scanner.blanks()
    start, depth = scanner.at, 0
    while token := (yield from scanner.accept(*('"[{]}' if depth else '"[{'))):
        if token == '"':
            yield from read_json_string(scanner)
        else:
            depth += 1 if token in "[{" else -1
        if not depth:
            return scanner.text[start : scanner.at]
        yield from scanner.run(_PLAIN)
    return (yield from scanner.run(_SCALAR))


def read_json_string(scanner: Scanner) -> Reads[str]:
    """The rest of a string whose opening quote has been read."""
    parts: list[str] = []
    yield from _stream_json_string(scanner, parts.append)
    return "".join(parts)


def _stream_json_string(scanner: Scanner, sink: Callable[[str], None]) -> Reads[bool]:
    """Forgives raw line breaks, and takes an unknown escape, as in a regex or a Windows path, as it is written."""
    while (token := (yield from scanner.until('"\\', sink))) == "\\":
        if letter := (yield from scanner.accept(*_ESCAPES)):
            sink(_ESCAPES[letter])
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


def _finish(scanner: Scanner, call: CallWriter, *, well_formed: bool) -> bool:
    """A call that was cut short stays open, so that no client runs it with half of its arguments."""
    if well_formed or not scanner.ran_out:
        call.close()
    return well_formed


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
