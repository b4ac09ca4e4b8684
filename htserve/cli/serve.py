"""`htserve serve` and `htserve plan`."""

import errno
import ipaddress
import json
import logging
import math
import os
import signal
import socket
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace
from rich.console import Console

from htserve.checkpoint import Checkpoint, Metadata, open_checkpoint, resolve
from htserve.checkpoint.naming import model_name
from htserve.cli.flags import KEY_VARIABLE
from htserve.cli.llama_flags import KEY_VARIABLES
from htserve.cli.plan_view import print_replicas, replicas_json
from htserve.cli.recipes import catalog_of, recipe_of
from htserve.errors import UserError
from htserve.hibernate.store import Store
from htserve.planning import Options, find_cards, make_plan, parse_cards
from htserve.planning.companions import with_companions
from htserve.planning.drafting import with_drafter
from htserve.planning.figures import GIB, USUAL_CORES
from htserve.planning.host import available_host_bytes, usable_cores
from htserve.planning.plan import Card, Parking, Plan, Sharing
from htserve.planning.processor import Processor
from htserve.planning.replicas import plan_replicas, replica_advice
from htserve.planning.room import Room
from htserve.server.catalog import Recipe
from htserve.standby import Standby

if TYPE_CHECKING:
    from htserve.server.models import Models

BACKLOG = 1024

log = logging.getLogger("htserve")


def plan(flags: Namespace) -> None:
    recipe = recipe_of(vars(flags))
    checkpoint, planned = _planned(flags, recipe, flags.cards, advises=True)
    _check_front(checkpoint.metadata, recipe.template)
    if flags.json:
        print(json.dumps(replicas_json(planned), indent=2))
    else:
        print_replicas(planned, Console())


def serve(flags: Namespace, standby: Standby) -> None:
    """The order is for speed: first whatever can be refused, then the ranks, and the slow imports while they load."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    if flags.node_rank:
        from htserve.cli.cluster import join

        return join(flags)
    listener = _listen(flags.host, flags.port)
    url = _url(listener)
    models, announce = _one_model(flags, url, standby) if flags.model else _library(flags, url)

    import asyncio

    from htserve.server.app import make_app
    from htserve.server.run import run

    app = make_app(models, flags.host, flags.api_key, flags.allow_host)
    log.info("Listening on %s", url)
    if not flags.api_key:
        _warn_of_no_key(listener)
    return asyncio.run(run(app, models, listener, announce))


def _one_model(flags: Namespace, url: str, standby: Standby) -> tuple["Models", Callable[[], None]]:
    recipe = recipe_of(vars(flags))
    hub = None
    if flags.nnodes > 1:
        from htserve.cli.cluster import gather

        checkpoint, planned, hub = gather(flags, recipe.options)
    else:
        checkpoint, planned = _planned(flags, recipe, standby=standby)
    if flags.hibernate_dir:
        Store(flags.hibernate_dir).prepare()

    from htserve.engine import Engine

    plans = [replace(each, parking=_parking(flags)) for each in planned]
    engine = Engine(plans, flags.hibernate_dir, recipe.sleep_idle_seconds, hub=hub, standby=standby)
    engine.spawn()
    standby.close()  # only a library keeps one

    from htserve.server.models import OneModel
    from htserve.server.service import Service
    from htserve.server.settings import recommended_sampling
    from htserve.text.chat import Chat
    from htserve.text.tokenizer import load_tokenizer

    name, tokenizer = flags.served_model_name or model_name(checkpoint.files[0].name), load_tokenizer(checkpoint)
    chat = Chat(checkpoint, tokenizer, recipe.template)
    service = Service(name, engine, tokenizer, chat, recommended_sampling(checkpoint.metadata))
    service.defaults = recipe.defaults
    print_replicas(planned, Console())
    return OneModel(service), lambda: log.info("%s is ready at %s (%s start)", name, url, engine.boot)


def _library(flags: Namespace, url: str) -> tuple["Models", Callable[[], None]]:
    catalog = catalog_of(flags)
    if flags.hibernate_dir:
        Store(flags.hibernate_dir).prepare()
    on_cpu = all(recipe.options.device == "cpu" for recipe in (catalog.usual, *catalog.recipes.values()))
    room = Room([] if on_cpu else find_cards(), available_host_bytes(), n_cores=usable_cores())

    from htserve.server.library import Library

    def announce() -> None:
        names = ", ".join(offer.name for offer in catalog.offers()) or "no model yet"
        log.info("The library is ready at %s with %s.", url, names)
        if not flags.hibernate_dir:
            log.info("Without --hibernate-dir, a model that has to park loses its cached conversations.")

    return Library(catalog, room, flags.models_max, flags.hibernate_dir, _parking(flags)), announce


def _parking(flags: Namespace) -> Parking:
    """A library parks no weights, since a second copy of every model would double its disk."""
    budget_bytes = math.ceil(flags.hibernate_budget_gb * GIB) if flags.hibernate_budget_gb else None
    return Parking(weights=bool(flags.model), budget_bytes=budget_bytes)


def _planned(
    flags: Namespace, recipe: Recipe, cards: str | None = None, advises: bool = False, standby: Standby | None = None
) -> tuple[Checkpoint, list[Plan]]:
    """A plan for each replica. `cards` are another machine's, whose RAM is taken to be enough, and its CPU usual."""
    options = recipe.options

    def cards_now() -> list[Card]:
        return [] if options.device == "cpu" else parse_cards(cards) if cards else find_cards()

    def plan_for(checkpoint: Checkpoint, parked: Sequence[Sharing] = ()) -> list[Plan]:
        def plan_one(room: Room, own: Options) -> Plan:
            if cards and room.n_cores:
                return make_plan(checkpoint, room.cards, own, parked, processor=Processor(room.n_cores))
            return room.plan(checkpoint, own, parked)

        ram_bytes = available_host_bytes() + (standby.n_bytes if standby else 0)  # the plan counts it as a rank's
        room = Room(cards_now(), ram_bytes, n_cores=USUAL_CORES if cards else usable_cores())
        first, *others = plan_replicas(room, options, plan_one)
        if advises and (advice := replica_advice(room, options, first, plan_one)):
            first = replace(first, reasons=(*first.reasons, advice))
        return [first, *others]

    def before_download(checkpoint: Checkpoint) -> None:
        first, *_ = plan_for(with_drafter(checkpoint, options) if options.speculative_draft_model_path else checkpoint)
        if checkpoint.projector and (options.mmproj or not first.models.vision):
            raise UserError("Its mmproj file would not be used.")
        _check_front(checkpoint.metadata, recipe.template)

    store = Store(flags.hibernate_dir) if flags.hibernate_dir else None
    if store:
        store.check()
    cards_now()  # a driver that cannot run is refused before any download or conversion
    checkpoint = with_companions(
        open_checkpoint(resolve(flags.model, before_download)), options, store.splits if store else None
    )
    return checkpoint, plan_for(checkpoint, store.splits(checkpoint.files) if store else ())


def _check_front(metadata: Metadata, template: str | None) -> None:
    """Refuses what `serve` would while it builds the tokenizer, the chat and the service, but builds none of them."""
    from htserve.server.settings import recommended_sampling
    from htserve.text.template import TEMPLATE_KEY, TOOLS_TEMPLATE_KEY, Template
    from htserve.text.vocabulary import find_end_tokens, load_merges, load_vocabulary
    from htserve.text.words import word_rule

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


def _warn_of_no_key(listener: socket.socket) -> None:
    for name in filter(os.environ.get, KEY_VARIABLES):
        log.warning("$%s is llama-server's, and is not read: this server is open. Set $%s.", name, KEY_VARIABLE)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach this port can use the server. --api-key prevents that.")
