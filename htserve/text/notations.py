"""The ways in which a call's arguments are written."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from htserve.text.patterns import Element, fill, pieces

RAW_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Json:
    pattern: ClassVar[str] = "{"  # how the arguments start

    def write(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class GemmaJson:
    """JSON with bare keys, whose strings stand between two of a token and escape nothing."""

    pattern: ClassVar[str] = f"{{KEY:{RAW_QUOTE}VALUE{RAW_QUOTE}}}"

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return RAW_QUOTE + value + RAW_QUOTE if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Tags:
    """Each argument in tags of its own, a string bare and any other value as JSON."""

    pattern: str  # of one argument, with the holes KEY and VALUE

    @property
    def parameter(self) -> Element:
        return Element(self.pattern.partition("KEY")[0], self.ending.strip())

    @property
    def after_key(self) -> list[str]:
        return pieces(self.pattern.partition("KEY")[2].partition("VALUE")[0])

    @property
    def ending(self) -> str:
        return self.pattern.partition("VALUE")[2]

    @property
    def has_own_lines(self) -> bool:
        """Whether line breaks stand around a value, and are no part of it."""
        return self.ending.startswith("\n")

    def write(self, arguments: dict[str, Any]) -> str:
        bare = {key: value if isinstance(value, str) else Json().write(value) for key, value in arguments.items()}
        return "".join(fill(self.pattern, KEY=key, VALUE=value) for key, value in bare.items())


Notation = Json | GemmaJson | Tags
