"""The --config file. A key is a flag, whose own parser reads its value, so the two cannot disagree."""

import difflib
import json
import tomllib
from argparse import Action, ArgumentTypeError
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from htserve.cli import values
from htserve.cli.llama_flags import advice_on
from htserve.errors import UserError
from htserve.planning import Options
from htserve.server.defaults import Defaults

PRESET_KEYS = Defaults.__struct_fields__
MODEL_KEYS = (*PRESET_KEYS, *Options.__struct_fields__, "model", "chat_template", "sleep_idle_seconds")
MODEL_FLAGS = ("model", "speculative_draft_model_path", "mmproj")  # a file, or else a name
MUST_EXIST = ("models_dir", "chat_template")

Keys = tuple[str, ...]  # the way to a value, as the file spells it
Flags = dict[str, Any]  # parsed values, by their attribute's name


class ModelTable(NamedTuple):
    flags: Flags
    aliases: tuple[str, ...]
    presets: dict[str, Flags]


def read_config(path: Path, flags: Mapping[str, Action]) -> tuple[Flags, dict[str, ModelTable]]:
    """The flags at the top of the file, and the table of each model."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Give --config a TOML file in UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text goes in quotes, and a path with backslashes in single quotes."
        raise UserError(f"{path} is not valid TOML: {error}. {hint}") from None
    return _Reader(path, text, flags).read(document)


class _Reader:
    def __init__(self, path: Path, text: str, flags: Mapping[str, Action]) -> None:
        self._path, self._lines, self._flags = path, text.split("\n"), flags
        self._names: set[str] = set()

    def read(self, document: dict[str, Any]) -> tuple[Flags, dict[str, ModelTable]]:
        shared = self._parsed((), document, self._flags.keys() - {"config"}, nested=["models"])
        return shared, {keys[-1]: self._model(keys, table) for keys, table in self._tables((), document, "models")}

    def _model(self, at: Keys, table: dict[str, Any]) -> ModelTable:
        flags = self._parsed(at, table, MODEL_KEYS, nested=["aliases", "presets"])
        aliases = table.get("aliases", [])
        aliases = tuple(map(str, aliases if isinstance(aliases, list) else [aliases]))
        for alias in aliases:
            self._claim((*at, "aliases"), alias)
        presets = {keys[-1]: self._parsed(keys, own, PRESET_KEYS) for keys, own in self._tables(at, table, "presets")}
        return ModelTable(flags, aliases, presets)

    def _tables(self, at: Keys, parent: dict[str, Any], key: str) -> Iterator[tuple[Keys, dict[str, Any]]]:
        advice = f"Each of the {key} is a table of its own: [{'.'.join((*at, key))}.NAME]."
        if not isinstance(tables := parent.get(key, {}), dict):
            raise self._mistake((*at, key), advice)
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise self._mistake((*at, key, name), advice)
            self._claim((*at, key, name), name)
            yield (*at, key, name), table

    def _claim(self, at: Keys, name: str) -> None:
        if not (name and name.isprintable()):
            raise self._mistake(at, f"{name!r} cannot be a name.")
        if name in self._names:
            raise self._mistake(at, f"The name {name!r} is already taken.")
        self._names.add(name)

    def _parsed(self, at: Keys, table: dict[str, Any], known: Collection[str], nested: Collection[str] = ()) -> Flags:
        parsed: Flags = {}
        for key, value in table.items():
            if key in nested:
                continue
            if (name := key.lstrip("-").replace("-", "_")) not in known:
                raise self._mistake((*at, key), self._why_unknown((*at, key), name, value, [*known, *nested]))
            if name in parsed:
                raise self._mistake((*at, key), f"{key} is given twice, in two spellings.")
            try:
                parsed[name] = self._value(self._flags[name], value)
            except ArgumentTypeError as error:
                raise self._mistake((*at, key), f"{key}: {error}.") from None
        return parsed

    def _value(self, flag: Action, value: Any) -> Any:
        if flag.nargs == 0:
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{value!r} is not true or false")
            return value
        if isinstance(flag.default, list):  # a flag that may be repeated
            return [self._one_value(flag, item) for item in (value if isinstance(value, list) else [value])]
        return self._one_value(flag, ",".join(map(str, value)) if isinstance(value, list) else value)

    def _one_value(self, flag: Action, value: Any) -> Any:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        if flag.choices and text not in flag.choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(flag.choices)}")
        if flag.type is not values.path and flag.dest not in MODEL_FLAGS:
            return flag.type(text) if callable(flag.type) else text
        if "\\" in text or not text.isprintable():
            raise ArgumentTypeError(f"{text!r} is a Windows path. Write it as Linux sees it, such as /mnt/c/models")
        path = self._path.parent / Path(text).expanduser()
        if (flag.dest in MUST_EXIST or text.endswith(".gguf")) and not path.exists():
            raise ArgumentTypeError(f"{path} does not exist")
        if flag.dest in MODEL_FLAGS:  # which may also be on the hub, or a folder with a :QUANT
            return str(path) if Path(str(path).rpartition(":")[0] or path).exists() else text
        return path

    def _why_unknown(self, at: Keys, name: str, value: Any, known: list[str]) -> str:
        key = at[-1]
        if name in self._flags and name != "config":
            if name in MODEL_KEYS:
                return f"A preset shares its model, and cannot change {key}. Move it to the model's table."
            return f"{key} is the whole server's. Move it above the first table."
        if len(at) > 1 and isinstance(value, dict) and not difflib.get_close_matches(name, known):
            return f'A name with a dot needs quotes: "{at[-2]}.{key}".'
        spelled = name.replace("_", "-")
        if advice := advice_on([f"--{spelled}", f"-{spelled}"]):
            return advice
        (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
        return f"There is no key {key!r}. The nearest is {nearest.replace('_', '-')}."

    def _mistake(self, at: Keys, message: str) -> UserError:
        return UserError(f"{self._path}, line {self._line_of(at)}: {message}")

    def _line_of(self, at: Keys) -> int:
        """tomllib keeps no places. A key is on the line after the longest valid start of the file that lacks it."""
        n_before = 0
        for n_lines in range(1, len(self._lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                if _has(tomllib.loads("\n".join(self._lines[:n_lines])), at):
                    break
                n_before = n_lines
        return n_before + 1


def _has(table: Any, keys: Keys) -> bool:
    return not keys or (isinstance(table, dict) and keys[0] in table and _has(table[keys[0]], keys[1:]))
