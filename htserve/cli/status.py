"""`htserve status`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from msgspec import convert, to_builtins

from htserve.cli.client import Client
from htserve.errors import UserError
from htserve.hibernate.store import Parked, Store


def status(flags: Namespace) -> None:
    if not flags.hibernate_dir:
        client = Client(flags.url, flags.api_key, flags.model)
        report = client.call("GET", client.about_model("/status"), "ranks")
        lines = [*_server_lines(report), *_parked_lines(convert(report["parked"], list[Parked]))]
    elif flags.hibernate_dir.is_dir():
        parked = Store(flags.hibernate_dir).parked()
        report, lines = {"parked": to_builtins(parked)}, list(_parked_lines(parked))
    else:
        raise UserError(f"There is no folder {flags.hibernate_dir}. Name the server's --hibernate-dir.")
    print(json.dumps(report, indent=2) if flags.json else "\n".join(f"{label:13}{text}" for label, text in lines))


def _server_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    load, kv, tokens, drafts = (report[key] for key in ("load", "kv", "tokens", "speculation"))
    state = report["state"]
    if loading := report["loading"]:
        state += f" ({loading['stage']} {loading['fraction']:.0%})"
    elif report["boot"]:
        state += f" ({report['boot']} start)"
    yield "Model", f"{report['model']}, {report['context_length']:,} tokens of context"
    yield "State", state
    replicas = report.get("replicas", [])
    for index, replica in enumerate(replicas if len(replicas) > 1 else []):
        requests = f"{replica['running']} running, {replica['waiting']} waiting"
        yield f"Replica {index}", f"{replica['state']}: {replica['fault'] or requests}"
    for rank in report["ranks"]:
        sizes = f"{size(rank['weight_bytes'])} of weights, {size(sum(rank['budget'].values()))} planned"
        place = "".join(f", {key} {rank[key]}" for key in ("node", "pid") if rank.get(key))  # a parked one has neither
        yield f"Rank {rank['index']}", f"{rank['name']}: {sizes}{place}"
    yield "Requests", f"{load['running']} running, {load['waiting']} waiting"
    yield "KV cache", f"{kv['used_tokens']:,} tokens in use and {kv['cached_tokens']:,} kept, of {kv['total_tokens']:,}"
    yield "Tokens", f"{tokens['prompt']:,} read ({tokens['cached']:,} from the cache), {tokens['generated']:,} written"
    yield "Speculation", f"{drafts['algorithm']}: {drafts['accepted']:,} of {drafts['drafted']:,} drafts accepted"


def _parked_lines(snapshots: list[Parked]) -> Iterator[tuple[str, str]]:
    for parked in snapshots:
        contents = f"{size(parked.n_bytes)} with {parked.cached_tokens:,} cached tokens"
        origin = f"from {', '.join(parked.cards)} at {parked.parked_at.astimezone():%Y-%m-%d %H:%M}"
        yield "Parked", f"{parked.model}: {contents}, {origin}"
    if not snapshots:
        yield "Parked", "nothing"


def size(n_bytes: int) -> str:
    return f"{n_bytes / 2**20:.0f} MiB" if n_bytes < 2**30 else f"{n_bytes / 2**30:.1f} GiB"
