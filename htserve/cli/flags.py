"""Every command's flags. Those of a model are named after the fields of `Options` and `Defaults`."""

import os
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import NoReturn

from htserve import __version__
from htserve.cli import values
from htserve.cli.llama_flags import advice_on
from htserve.specs.caches import KV_FORMATS

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
DEFAULT_MODELS_MAX = 4
MODEL_HELP = "a GGUF file, any part of a split one, or a hub NAME[:QUANT]"
KEY_VARIABLE = "HTSERVE_API_KEY"  # unlike a flag, it does not show in `ps`
CLUSTER_KEY_VARIABLE = "HTSERVE_CLUSTER_KEY"


class Parser(ArgumentParser):
    @property
    def flags(self) -> dict[str, Action]:
        """By the name of the attribute that each sets."""
        return {action.dest: action for action in self._actions if action.dest != "help"}

    def group(self, title: str, about: str | None = None) -> Callable[..., Action]:
        """Returns what adds a flag under this heading of the help."""
        return self.add_argument_group(title, about).add_argument

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"htserve: {message}. See `{self.prog} --help`.\n")


def parse_flags(argv: Sequence[str]) -> Namespace:
    """The values of a --config file stand in for the defaults. Its tables of models become `tables`."""
    parser = make_parser()
    if argv and argv[0] in ("serve", "plan") and (advice := advice_on(argv[1:])):
        parser.exit(2, f"htserve: {advice}\n")
    flags = parser.parse_args(argv)
    if flags.command != "serve":
        return flags
    serve: Parser = flags.parser
    if flags.config:
        from htserve.cli.config import read_config

        shared, tables = read_config(flags.config, serve.flags)
        model = flags.model or shared.pop("model", None)
        serve.set_defaults(**shared, tables=tables)
        flags = parser.parse_args(argv)
        flags.model = model
    if bool(flags.model) == bool(flags.models_dir or flags.tables):
        serve.error("give either one MODEL, or a library: --models-dir DIR, or a --config file with [models]")
    if flags.served_model_name and not flags.model:
        serve.error("--served-model-name is for one MODEL; a library's are named in the --config file")
    if flags.node_rank >= flags.nnodes:
        serve.error(f"--node-rank is {flags.node_rank}, but the {flags.nnodes} of --nnodes are numbered from 0")
    if (flags.nnodes > 1) != bool(flags.dist_init_addr):
        serve.error("several hosts need both --nnodes and --dist-init-addr, which is node 0's address and a free port")
    if flags.nnodes > 1 and (not flags.model or (flags.dp_size or 1) > 1):
        serve.error("--nnodes splits one MODEL, with no library or --dp-size; for those, run a server on each host")
    if flags.nnodes > 1 and flags.enable_dp_attention:
        serve.error("only stages cross hosts, and --enable-dp-attention would cross in every layer; leave it out")
    return flags


def make_parser() -> Parser:
    about = "Serves GGUF models on the GPUs in this machine, to OpenAI's, Anthropic's and Ollama's clients."
    parser = Parser(prog="htserve", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"htserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, add_flags: Callable[[Parser], None], summary: str) -> Parser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(handler=f"htserve.cli.{handler}", command=name, parser=sub)
        add_flags(sub)
        return sub

    command("serve", "launch:serve", _add_serve_flags, "Serve a model, or a library of them.")
    plan = command("plan", "serve:plan", _add_plan_flags, "Show how `serve` would use the cards. Loads nothing.")
    plan.add_argument("--cards", help='plan for these instead, as in "RTX 5090,RTX 3080:20480" (NAME[:MIB][@GB/S])')
    plan.add_argument("--json", action="store_true", help="print JSON")

    command("check", "check:check", lambda parser: None, "Test the cards and their links, with no model.")

    chat = command("chat", "chat:chat", _add_client_flags, "Chat with a running server.")
    chat.add_argument("message", nargs="?", help="answer this, followed by any piped input, and exit")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument("--thinking", type=values.switch, metavar="{on,off}", help="default: the server's")
    command("models", "models:models", _add_address_flags, "List a server's models, with their state and fit.")
    bench = command("bench", "bench:bench", _add_client_flags, "Time any OpenAI-compatible server.")
    bench.add_argument("--cases", type=values.names, metavar="NAMES", help="such as decode,prefill-4k (default: all)")
    status = command("status", "status:status", _add_client_flags, "Show a server's state, load and snapshots.")
    status.add_argument("--json", action="store_true", help="print the server's /status as it is")
    status.add_argument(
        "--hibernate-dir", type=values.path, metavar="DIR", help="list what is parked here; ask no server"
    )
    command("sleep", "client:control", _add_client_flags, "Free the cards' memory until the next request.")
    command("wake", "client:control", _add_client_flags, "Take the cards back now.")
    command("hibernate", "client:control", _add_client_flags, "Park the weights and conversations on disk, and sleep.")
    return parser


def _add_address_flags(parser: Parser) -> None:
    parser.add_argument("--url", default=f"http://{DEFAULT_HOST}:{DEFAULT_PORT}", help="default: %(default)s")
    _add_key(parser.add_argument, "the server's key")


def _add_client_flags(parser: Parser) -> None:
    _add_address_flags(parser)
    parser.add_argument("--model", metavar="NAME", help="one of a library's")


def _add_serve_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s (MODEL | --models-dir DIR | --config FILE) [options]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--config", type=values.path, metavar="FILE", help="TOML with any flag, for all or each model")
    parser.set_defaults(tables={})

    add = parser.group("a library", "A request's `model` picks one, which loads on demand.")
    add("--models-dir", type=values.path, metavar="DIR", help="offer every GGUF model under this folder")
    add("--models-max", type=values.count, default=DEFAULT_MODELS_MAX, metavar="N", help="how many may run at once")
    add("--default-model", metavar="NAME", help="for a request that names none")

    add = parser.group("several hosts", f"Each runs this, with one ${CLUSTER_KEY_VARIABLE}.")
    add("--nnodes", type=values.node_count, default=1, metavar="N", help="how many hosts share the model")
    add("--node-rank", type=values.whole, default=0, metavar="N", help="this one's number; node 0 serves HTTP")
    add("--dist-init-addr", type=values.address, metavar="HOST:PORT", help="where node 0 listens for the others")
    _add_serving_flags(parser)


def _add_plan_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    _add_serving_flags(parser)


def _add_serving_flags(parser: Parser) -> None:
    add = parser.group("server")
    add("--host", default=DEFAULT_HOST, help="the address to listen on (default: %(default)s)")
    add("--port", type=values.port, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)")
    _add_key(add, "require this key on every route but /health and the page's files")
    add(
        "--allow-host",
        type=values.host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="accept it in Host and Origin",
    )
    add("--served-model-name", metavar="NAME", help="the name that clients see (default: the file's)")
    add("--chat-template", type=values.path, metavar="FILE", help="a Jinja template to use in place of the model's")
    add("--yarn-factor", type=values.positive, metavar="X", help="stretch the model's context X times, with YaRN")
    add("--yarn-original-context", type=values.tokens, metavar="N", help="what it stretches (default: the file's)")
    add("--mmproj", metavar="FILE", help="the vision tower that reads images, or none (default: one beside the model)")

    add = parser.group("memory", "By default, these are fitted to the cards.")
    add(
        "--device",
        choices=["auto", "cuda", "cpu", "cuda+cpu"],
        help="auto takes the CPU when there is no card; cuda+cpu has it decode the weights that are in RAM",
    )
    add("--context-length", type=values.tokens, metavar="N", help="the most tokens in one request, its reply included")
    add(
        "--max-total-tokens",
        type=values.tokens,
        metavar="N",
        help="the tokens that the KV cache holds for all requests",
    )
    add("--max-running-requests", type=values.count, metavar="N", help="how many run at once; others wait")
    add("--kv-cache-dtype", choices=KV_FORMATS, help="q8_0 fits 1.9 times the tokens, q4_0 3.6 times (default: f16)")
    add(
        "--cpu-offload-gb",
        type=values.gib_or_auto,
        metavar="GIB",
        help="the most RAM for weights; 0 forbids offloading",
    )
    add("--gguf-kernels", choices=["htserve", "sgl"], help="whose matmul kernels to use (default: htserve)")
    add("--accumulation-dtype", choices=["auto", "f32"], help="auto lets prefill sum in fp16, and use int8")

    add = parser.group("several cards", "A RATIO has a weight for each rank, such as 2,1,1.")
    add("--dp-size", type=values.count, metavar="N", help="run N replicas of the model, each on its own cards")
    add("--enable-dp-attention", action="store_true", help="each rank owns whole requests, and shares only experts")
    add("--rank-gpu-id", type=values.names, metavar="IDS", help="each rank's card, by nvidia-smi's index or by UUID")
    add("--rank-tp-ratio", type=values.stage_ratios, metavar="RATIO", help="shares of every layer (default: auto)")
    add("--rank-vocab-ratio", type=values.ratio, metavar="RATIO", help="shares of the embedding and the head")
    add(
        "--rank-kv-ratio",
        type=values.ratio_or_auto,
        metavar="RATIO",
        help="shares of the KV cache; auto fills every card",
    )
    add(
        "--rank-layer-ratio", type=values.ratio, metavar="RATIO", help="stages of whole layers, alone or with the above"
    )
    add("--rank-auto-reserve-mib", type=values.whole, metavar="MIB", help="the memory to leave free for each rank")

    add = parser.group("speculation", "It never changes the output.")
    add(
        "--speculative-algorithm",
        metavar="NAME",
        help="auto (the default), none, mtp, ngram, eagle3, dflash, dspark or standalone",
    )
    add(
        "--speculative-draft-model-path",
        metavar="MODEL",
        help="a drafter or a small model with the same vocabulary, as a file or a hub name",
    )
    add(
        "--speculative-num-steps",
        type=values.count,
        metavar="N",
        help="drafts a step (default: follows their acceptance)",
    )
    add(
        "--speculative-eagle-topk",
        type=values.count,
        metavar="K",
        help="guesses at each draft's token; more than 1 (the default) makes a tree",
    )

    add = parser.group("handing the cards back")
    add("--hibernate-dir", type=values.path, metavar="DIR", help="park here on hibernate and exit; restore from here")
    add("--hibernate-budget-gb", type=values.positive, metavar="GIB", help="the most disk for all its snapshots")
    add("--sleep-idle-seconds", type=values.positive, metavar="S", help="sleep after this long without a request")

    add = parser.group("defaults", "For a request that does not say. By default, the model's.")
    add("--temperature", type=values.between(0, 100), metavar="X")
    add("--top-p", type=values.between(0, 1), metavar="X")
    add("--top-k", type=values.whole, metavar="N")
    add("--min-p", type=values.between(0, 1), metavar="X")
    add("--repetition-penalty", type=values.between(0.01, 100), metavar="X")
    add("--presence-penalty", type=values.between(-2, 2), metavar="X")
    add("--frequency-penalty", type=values.between(-2, 2), metavar="X")
    add("--thinking", type=values.switch, metavar="{on,off}")
    add("--reasoning-effort", metavar="LEVEL", help="such as low or high, for a template that reads one")
    add("--thinking-budget", type=values.tokens_or_zero, metavar="N", help="the tokens after which a thought is closed")
    add("--chat-template-kwargs", type=values.json_object, metavar="JSON", help="variables for the template")


def _add_key(add: Callable[..., object], meaning: str) -> None:
    default = os.environ.get(KEY_VARIABLE) or None
    add("--api-key", type=values.api_key, default=default, metavar="KEY", help=f"{meaning} (default: ${KEY_VARIABLE})")
