"""`htserve serve` and `htserve plan`."""

import errno
import ipaddress
import json
import logging
import signal
import socket
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing

from rich.console import Console

from htserve.checkpoint import Checkpoint, Metadata, open_checkpoint, resolve
from htserve.checkpoint.files import model_name
from htserve.cli.plan_view import plan_json, print_plan
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.planning import Options, find_cards, make_plan, parse_cards
from htserve.planning.host import available_host_bytes
from htserve.planning.link import with_measured_link
from htserve.planning.plan import Plan, Sharing

BACKLOG = 1024

log = logging.getLogger("htserve")


def plan(flags: Namespace) -> None:
    template = _template(flags)
    checkpoint, planned = _planned(flags, template, flags.cards)
    _check_front(checkpoint.metadata, template)
    if flags.json:
        print(json.dumps(plan_json(planned), indent=2))
    else:
        print_plan(planned, Console())


def serve(flags: Namespace) -> None:
    """The order is for speed: first whatever can be refused, then the ranks, and the slow imports while they load."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    listener = _listen(flags.host, flags.port)
    template = _template(flags)
    checkpoint, planned = _planned(flags, template)
    if flags.hibernate_dir:
        Store(flags.hibernate_dir).prepare()

    import asyncio

    from htserve.engine import Engine

    engine = Engine(planned, flags.hibernate_dir, flags.sleep_idle_seconds)
    engine.spawn()

    from htserve.text.chat import Chat
    from htserve.text.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(checkpoint)
    chat = Chat(checkpoint, tokenizer, template)

    from htserve.server.app import make_app
    from htserve.server.run import run
    from htserve.server.service import Service
    from htserve.server.settings import recommended_sampling

    name = flags.served_model_name or model_name(checkpoint.files[0].name)
    service = Service(name, engine, tokenizer, chat, recommended_sampling(checkpoint.metadata))
    app = make_app(service, flags.host, flags.api_key, flags.allow_host)
    url = _url(listener)
    print_plan(planned, Console())
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    log.info("Listening on %s", url)
    if not flags.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach this port can use the server. --api-key prevents that.")
    life = run(app, engine, listener, lambda: log.info("%s is ready at %s (%s start)", name, url, engine.boot))
    with closing(chat):
        asyncio.run(life)


def _planned(flags: Namespace, template: str | None, cards: str | None = None) -> tuple[Checkpoint, Plan]:
    given = {name: getattr(flags, name) for name in Options.__struct_fields__}
    options = Options(**{name: value for name, value in given.items() if value is not None})

    def plan_for(checkpoint: Checkpoint, parked: Sequence[Sharing] = ()) -> Plan:
        found = [] if options.device == "cpu" else parse_cards(cards) if cards else find_cards()
        if cards:  # another machine's, whose RAM is taken to be enough
            return make_plan(checkpoint, found, options, parked)
        planned = make_plan(checkpoint, found, options, parked, ram_bytes=available_host_bytes())
        if planned.offloads:  # only then does a link matter enough to be measured
            measured = [with_measured_link(card) for card in found]
            planned = make_plan(checkpoint, measured, options, parked, ram_bytes=available_host_bytes())
        return planned

    def before_download(checkpoint: Checkpoint) -> None:
        plan_for(checkpoint)
        _check_front(checkpoint.metadata, template)

    store = Store(flags.hibernate_dir) if flags.hibernate_dir else None
    if store:
        store.check()
    checkpoint = open_checkpoint(resolve(flags.model, before_download))
    return checkpoint, plan_for(checkpoint, store.splits(checkpoint.files) if store else ())


def _check_front(metadata: Metadata, template: str | None) -> None:
    """Refuses what `serve` would while it builds the tokenizer, the chat and the service, but builds none of them."""
    from htserve.server.settings import recommended_sampling
    from htserve.text.template import TEMPLATE_KEY, TOOLS_TEMPLATE_KEY, Template
    from htserve.text.vocabulary import find_end_tokens, is_sentencepiece, load_merges, load_vocabulary
    from htserve.text.words import word_rule

    if not is_sentencepiece(metadata):
        word_rule(metadata)
    find_end_tokens(metadata, load_vocabulary(metadata))
    load_merges(metadata)
    if template is None:
        for key in TEMPLATE_KEY, TOOLS_TEMPLATE_KEY:
            Template(metadata.string(key, ""), {})
    recommended_sampling(metadata)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError is how bind refuses a name that it cannot encode
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop what is listening there, or pick another --port.") from None
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it: a token goes out at once
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _template(flags: Namespace) -> str | None:
    if not flags.chat_template:
        return None
    from htserve.text.template_file import read_template

    return read_template(flags.chat_template)
