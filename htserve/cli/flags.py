"""Every command's flags. Those of the plan are named after the fields of `Options`."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from htserve import __version__
from htserve.specs.caches import KV_FORMATS

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
KEY_VARIABLE = "HTSERVE_API_KEY"  # unlike a flag, it does not show in `ps`


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"htserve: {message}. See `{self.prog} --help`.\n")


def make_parser() -> Parser:
    about = "Serves a GGUF model on the GPUs in this machine, to OpenAI's and Anthropic's clients."
    parser = Parser(prog="htserve", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"htserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, add_flags: Callable[[Parser], None], summary: str) -> Parser:
        usage = "%(prog)s MODEL [options]" if add_flags is _add_serving_flags else None
        sub = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        sub.set_defaults(handler=f"htserve.cli.{handler}", command=name)
        add_flags(sub)
        return sub

    command("serve", "serve:serve", _add_serving_flags, "Serve a model.")
    plan = command("plan", "serve:plan", _add_serving_flags, "Show how `serve` would use the cards. Loads nothing.")
    plan.add_argument("--cards", help='plan for these cards instead, such as "RTX 5090,RTX 3080:20480" (NAME[:MIB])')
    plan.add_argument("--json", action="store_true", help="print JSON")

    chat = command("chat", "chat:chat", _add_client_flags, "Chat with a running server.")
    chat.add_argument("message", nargs="?", help="answer this, followed by any piped input, and exit")
    bench = command("bench", "bench:bench", _add_client_flags, "Time any OpenAI-compatible server.")
    bench.add_argument("--cases", type=_names, metavar="NAMES", help="such as decode,prefill-4k (default: all five)")
    status = command("status", "status:status", _add_client_flags, "Show a server's state, load and snapshots.")
    status.add_argument("--json", action="store_true", help="print the server's /status as it is")
    status.add_argument("--hibernate-dir", type=_path, metavar="DIR", help="list what is parked here; ask no server")
    command("sleep", "client:control", _add_client_flags, "Free the cards' memory until the next request.")
    command("wake", "client:control", _add_client_flags, "Take the cards back now.")
    command("hibernate", "client:control", _add_client_flags, "Park the weights and conversations on disk, and sleep.")
    return parser


def _add_client_flags(parser: Parser) -> None:
    parser.add_argument("--url", default=f"http://{DEFAULT_HOST}:{DEFAULT_PORT}", help="default: %(default)s")
    _add_key(parser.add_argument, "the server's key")


def _add_serving_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GGUF file, any part of a split one, or a hub NAME[:QUANT]")

    add = parser.add_argument_group("server").add_argument
    add("--host", default=DEFAULT_HOST, help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)")
    _add_key(add, "require this key on every route but /health")
    add("--allow-host", type=_host, action="append", default=[], metavar="NAME", help="accept it in Host and Origin")
    add("--served-model-name", metavar="NAME", help="the name that clients see (default: the file's)")
    add("--chat-template", type=_path, metavar="FILE", help="a Jinja template to use in place of the model's")

    add = parser.add_argument_group("memory", "By default, these are fitted to the cards.").add_argument
    add("--device", choices=["auto", "cuda", "cpu"], help="auto takes the CPU when there is no card")
    add("--context-length", type=_count, metavar="N", help="the most tokens in one request, its reply included")
    add("--max-total-tokens", type=_count, metavar="N", help="the tokens that the KV cache holds for all requests")
    add("--max-running-requests", type=_count, metavar="N", help="how many run at once; others wait")
    add("--kv-cache-dtype", choices=KV_FORMATS, help="q8_0 fits 1.9 times the tokens, q4_0 3.6 times (default: f16)")
    add("--cpu-offload-gb", type=_gib_or_auto, metavar="GIB", help="the most RAM for weights; 0 forbids offloading")
    add("--gguf-kernels", choices=["htserve", "sgl"], help="whose matmul kernels to use (default: htserve)")

    add = parser.add_argument_group("several cards", "A RATIO has a weight for each rank, such as 2,1,1.").add_argument
    add("--rank-gpu-id", type=_names, metavar="IDS", help="each rank's card, by nvidia-smi's index or by UUID")
    add("--rank-tp-ratio", type=_ratio_or_auto, metavar="RATIO", help="shares of every layer (default: auto)")
    add("--rank-vocab-ratio", type=_ratio, metavar="RATIO", help="shares of the embedding and the head")
    add("--rank-kv-ratio", type=_ratio_or_auto, metavar="RATIO", help="shares of the KV cache; auto fills every card")
    add("--rank-layer-ratio", type=_ratio, metavar="RATIO", help="split by whole layers instead")
    add("--rank-auto-reserve-mib", type=_whole, metavar="MIB", help="the memory to leave free for each rank")

    add = parser.add_argument_group("speculation", "It never changes the output.").add_argument
    add("--speculative-algorithm", metavar="{auto,none,mtp,ngram}", help="default: auto")
    add("--speculative-num-steps", type=_count, metavar="N", help="drafts a step (default: follows their acceptance)")

    add = parser.add_argument_group("handing the cards back").add_argument
    add("--hibernate-dir", type=_path, metavar="DIR", help="park here on hibernate and exit; restore from here")
    add("--sleep-idle-seconds", type=_positive, metavar="S", help="sleep after this long without a request")


def _add_key(add: Callable[..., object], meaning: str) -> None:
    default = os.environ.get(KEY_VARIABLE) or None
    add("--api-key", type=_key, default=default, metavar="KEY", help=f"{meaning} (default: ${KEY_VARIABLE})")


def _key(text: str) -> str:
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ArgumentTypeError("a key must be printable ASCII, neither empty nor with spaces around it")
    return text


def _host(text: str) -> str:
    if text != "*" and (text.count(":") == 1 or not set(text).isdisjoint("/*, ")):
        raise ArgumentTypeError(f"{text!r} would match nothing; give one whole name, with no scheme or port, or '*'")
    return text


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _whole(text: str, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)


def _count(text: str) -> int:
    return _whole(text, lowest=1)


def _port(text: str) -> int:
    return _whole(text, highest=65535)


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _gib_or_auto(text: str) -> float | str:
    return text if text == "auto" else 0.0 if re.fullmatch(r"0+(\.0*)?", text) else _positive(text)


def _ratio(text: str) -> tuple[float, ...]:
    return tuple(map(_positive, text.split(",")))


def _ratio_or_auto(text: str) -> tuple[float, ...] | str:
    return text if text == "auto" else _ratio(text)
