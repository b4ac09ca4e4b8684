"""`htserve serve --nnodes`: what this node brings to the cluster, and the life of a node other than 0."""

import logging
import os
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import asdict, replace

import htserve
from htserve.checkpoint import Checkpoint, open_checkpoint, resolve
from htserve.cli.flags import CLUSTER_KEY_VARIABLE
from htserve.cli.recipes import recipe_of
from htserve.engine.hosts.hub import Hub
from htserve.engine.hosts.network import Address
from htserve.engine.hosts.node import Node
from htserve.engine.hosts.wire import Terms
from htserve.errors import UserError
from htserve.hibernate.hashing import bytes_hash
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.store import Store
from htserve.planning import Options, find_cards
from htserve.planning.companions import with_companions
from htserve.planning.host import available_host_bytes, total_host_bytes
from htserve.planning.hosts import Host, plan_hosts
from htserve.planning.options import NO_MMPROJ
from htserve.planning.plan import Plan

LEAST_KEY_LENGTH = 16
SOURCES = {".py", ".cu", ".cuh", ".cpp", ".h"}

log = logging.getLogger("htserve")


def gather(flags: Namespace, options: Options) -> tuple[Checkpoint, list[Plan], Hub]:
    """On node 0: waits for the others, and plans."""
    hub = Hub(Address(*flags.dist_init_addr), flags.nnodes, _key())
    _this_host(options)  # a driver that cannot run is refused before any download
    store = _store(flags.hibernate_dir)
    checkpoint = _open(flags, options, store)
    model = ModelFiles(list(map(str, checkpoint.files)))
    others = hub.gather(_terms(flags, options, model, store))
    model.require_unchanged()
    parked = store.splits(checkpoint.files) if store else ()
    plan = plan_hosts(checkpoint, [_this_host(options), *others], options, parked)
    return checkpoint, [replace(plan, interface=hub.interface)], hub


def join(flags: Namespace) -> None:
    """On any other node, until a signal. Its snapshots lie in a subfolder, since hosts may share the folder."""
    key, options = _key(), recipe_of(vars(flags)).options
    _this_host(options)
    folder = flags.hibernate_dir and flags.hibernate_dir / f"node-{flags.node_rank}"
    model = ModelFiles(list(map(str, _open(flags, options, store := _store(folder)).files)))
    address, terms = Address(*flags.dist_init_addr), _terms(flags, options, model, store)
    try:
        Node(flags.node_rank, address, key, terms, model, lambda: _this_host(options), folder).run()
    except KeyboardInterrupt:
        log.info("Exiting.")


def _open(flags: Namespace, options: Options, store: Store | None) -> Checkpoint:
    return with_companions(open_checkpoint(resolve(flags.model)), options, store.splits if store else None)


def _key() -> str:
    if len(key := os.environ.get(CLUSTER_KEY_VARIABLE, "")) < LEAST_KEY_LENGTH:
        raise UserError(
            f"--nnodes needs ${CLUSTER_KEY_VARIABLE}, the same on every node and of at least {LEAST_KEY_LENGTH} "
            "characters. `openssl rand -hex 32` makes one."
        )
    return key


def _this_host(options: Options) -> Host:
    return Host([] if options.device == "cpu" else find_cards(), available_host_bytes(), total_host_bytes())


def _store(folder: Path | None) -> Store | None:
    if not folder:
        return None
    (store := Store(folder)).prepare()
    return store


def _terms(flags: Namespace, options: Options, model: ModelFiles, store: Store | None) -> Terms:
    """A file is known by its content, whatever its name. A snapshot spares reading it."""
    log.info("Identifying the model's files.")
    files = model.identify(store.known_files() if store else {})
    given = asdict(options) | {"nnodes": flags.nnodes, "hibernate_dir": store and "given"}
    given["speculative_draft_model_path"] = options.speculative_draft_model_path and "given"
    given["mmproj"] = options.mmproj and (NO_MMPROJ if options.mmproj == NO_MMPROJ else "given")
    return Terms(
        {
            "htserve's version": f"{htserve.__version__} (sources {_source_hash()})",
            "torch's version": version("torch").partition("+")[0],
            "the model's hash": "+".join(file.hash for file in files),
        }
        | {f"--{name.replace('_', '-')}": _spelled(value) for name, value in given.items()}
    )


def _source_hash() -> str:
    """Two checkouts may have one version number, and lay out a plan differently."""
    paths = sorted(path for path in Path(htserve.__file__).parent.rglob("*") if path.suffix in SOURCES)
    return bytes_hash(b"".join(path.read_bytes() for path in paths))[:8]


def _spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ("/" if isinstance(value[0], tuple) else ",").join(map(_spelled, value))
    return "not given" if value is None else str(value).removesuffix(".0")
