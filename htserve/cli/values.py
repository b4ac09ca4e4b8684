"""Reads the value of a flag from its text."""

import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

SWITCH_WORDS = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
TOKEN_UNITS = {"k": 1 << 10, "m": 1 << 20}


def api_key(text: str) -> str:
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ArgumentTypeError("a key must be printable ASCII, neither empty nor with spaces around it")
    return text


def host_name(text: str) -> str:
    if text != "*" and (text.count(":") == 1 or not set(text).isdisjoint("/*, ")):
        raise ArgumentTypeError(f"{text!r} would match nothing; give one whole name, with no scheme or port, or '*'")
    return text


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def whole(text: str, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)


def count(text: str) -> int:
    return whole(text, lowest=1)


def node_count(text: str) -> int:
    return whole(text, 1, 8)


def port(text: str) -> int:
    return whole(text, highest=65535)


def address(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d+)", text, re.ASCII)):
        raise ArgumentTypeError(f"{text!r} is not an IPv4 address or a name with a port, such as 192.168.1.10:5000")
    return match[1], whole(match[2], 1, 65535)


def positive(text: str) -> float:
    if not 0 < (number := _number(text)) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def gib_or_auto(text: str) -> float | str:
    if text == "auto":
        return text
    if not 0 <= (number := _number(text)) < math.inf:
        raise ArgumentTypeError(f"{text!r} is neither auto nor a number of GiB, such as 8 or 0")
    return number


def ratio(text: str) -> tuple[float, ...]:
    return tuple(map(positive, text.split(",")))


def ratio_or_auto(text: str) -> tuple[float, ...] | str:
    return text if text == "auto" else ratio(text)


def stage_ratios(text: str) -> tuple[tuple[float, ...], ...] | tuple[float, ...] | str:
    return tuple(map(ratio, text.split("/"))) if "/" in text else ratio_or_auto(text)


def tokens(text: str) -> int:
    """As models' cards give a context: 128k is 131,072."""
    if match := re.fullmatch(r"(\d{1,9})([km])", text.lower()):
        text = str(int(match[1]) * TOKEN_UNITS[match[2]])
    return count(text)


def tokens_or_zero(text: str) -> int:
    return 0 if text == "0" else tokens(text)


def between(lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := _number(text)) <= highest:
            raise ArgumentTypeError(f"{text!r} is not a number from {lowest:g} to {highest:g}")
        return value

    return number


def switch(text: str) -> bool:
    if text.lower() not in SWITCH_WORDS:
        raise ArgumentTypeError(f"{text!r} is neither on nor off")
    return SWITCH_WORDS[text.lower()]


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    raise ArgumentTypeError(f"{text!r} is not a JSON object")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
