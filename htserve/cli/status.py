"""`htserve status`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from htserve.cli.client import Client


def status(flags: Namespace) -> None:
    report = Client(flags.url, flags.api_key).call("GET", "/status")
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _lines(report):
            print(f"{label:13}{text}")


def _lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    load, kv, tokens, drafts = (report[key] for key in ("load", "kv", "tokens", "speculation"))
    loading = report["loading"]
    detail = f"{loading['stage']} {loading['fraction']:.0%}" if loading else f"{report['boot']} start"
    yield "Model", f"{report['model']}, {report['context_length']:,} tokens of context"
    yield "State", f"{report['state']} ({detail})"
    for rank in report["ranks"]:
        sizes = f"{_size(rank['weight_bytes'])} of weights, {_size(sum(rank['budget'].values()))} planned"
        yield f"Rank {rank['index']}", f"{rank['name']}: {sizes}, pid {rank['pid']}"
    yield "Requests", f"{load['running']} running, {load['waiting']} waiting"
    yield "KV cache", f"{kv['used_tokens']:,} tokens in use and {kv['cached_tokens']:,} kept, of {kv['total_tokens']:,}"
    yield "Tokens", f"{tokens['prompt']:,} read ({tokens['cached']:,} from the cache), {tokens['generated']:,} written"
    yield "Speculation", f"{drafts['algorithm']}: {drafts['accepted']:,} of {drafts['drafted']:,} drafts accepted"
    for parked in report["parked"]:
        when = datetime.fromisoformat(parked["parked_at"]).astimezone()
        contents = f"{_size(parked['n_bytes'])} with {parked['cached_tokens']:,} cached tokens"
        yield "Parked", f"{parked['model']}: {contents}, since {when:%Y-%m-%d %H:%M}"


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 2**20:.0f} MiB" if n_bytes < 2**30 else f"{n_bytes / 2**30:.1f} GiB"
