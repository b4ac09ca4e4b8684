#!/usr/bin/env python3
"""Run htserve and llama.cpp's server one after the other on the same card and file, and print the table.

    compare.py MODEL --llama-server PATH [--rows plain,drafts] [--free-gib 11 --llama-flags '...']

Every row is the best of the settings tried for that server. The share of the card's measured read bandwidth is the
weights that one token needs, times tokens a second. Drafts and batches read them once for several tokens, and so can
pass 100%.

With --free-gib, the rest of the card's memory is held meanwhile. The card keeps its speed and its link.
With --device cpu, both run on the cores that this process may use, which taskset can limit.
"""

import argparse
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median, stdev

import httpx
import numpy as np

from htserve.checkpoint import open_checkpoint
from htserve.cli.bench import CASES, WARM_UP, measure
from htserve.cli.client import Client
from htserve.planning.host import usable_cores

ROWS = {  # name: its case, and its label in the table
    "plain": ("decode", "`decode`, plain"),
    "drafts": ("decode", "`decode`, MTP"),
    "sampled": ("decode-sampled", "`decode-sampled`, MTP"),
    "at-30k": ("decode-at-30k", "`decode-at-30k`, MTP"),
    "batch": ("decode-8", "`decode-8`"),
    "prefill": ("prefill-4k", "`prefill-4k`"),
    "turn": ("prefill-200", "`prefill-200`"),
}
LLAMA_FLAGS = "-ngl 999 -fa on -c 49152 -b 2048 -ub 2048 --cache-ram 0 -bs"
LLAMA_CPU_FLAGS = f"--device none -c 8192 --cache-ram 0 -t {usable_cores()}"
DRAFTED = ["drafts", "sampled", "at-30k"]
N_REPEATS = 3  # the servers round differently, so their replies part, and with them their luck with drafts
READ_CEILING = """
import sys, torch
x = torch.rand(1 << 30, device="cuda")
start, end = torch.cuda.Event(True), torch.cuda.Event(True)
x.sum(), start.record(), [x.sum() for _ in range(10)], end.record(), end.synchronize()
print(10 * x.nbytes / start.elapsed_time(end) * 1e3, torch.cuda.get_device_name(), flush=True)
if len(sys.argv) > 1:
    del x
    torch.cuda.empty_cache()
    n_bytes = torch.cuda.mem_get_info()[0] - int(float(sys.argv[1]) * 2**30)
    ballast = torch.empty(n_bytes, dtype=torch.uint8, device="cuda")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def running(command: list[str], poll_seconds: float = 0.1) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"This did not start: {' '.join(command)}\n{Path(log.name).read_text(errors='replace')}")
                time.sleep(poll_seconds)
            yield Client(url, None)
        finally:
            server.terminate()


@contextmanager
def card(free_gib: float | None) -> Iterator[tuple[float, str]]:
    """Its read bandwidth and its name."""
    command = [sys.executable, "-c", READ_CEILING, *([str(free_gib)] if free_gib else [])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        ceiling, name = holder.stdout.readline().strip().split(" ", 1)
        holder.stdout.readline()  # the ballast is taken, or the process has ended
        yield float(ceiling), name


def offload_counters(client: Client) -> np.ndarray:
    """Experts chosen, those missed, and bytes fetched. llama.cpp has none."""
    text = httpx.get(f"{client.url}/metrics").text
    names = "expert_lookups", "expert_misses", "offload_fetched_bytes"
    return np.array(
        [sum(map(float, re.findall(rf"^htserve_{name}_total (\S+)", text, re.MULTILINE))) for name in names]
    )


def is_healthy(url: str) -> bool:
    """The URL is plain HTTP, and loading certificates would cost each poll more than its pause."""
    try:
        return httpx.get(f"{url}/health", verify=False).is_success
    except httpx.TransportError:
        return False


def luck(speeds: list[float]) -> str:
    """The standard error of their median, which for a normal spread is 1.25 times that of their mean."""
    return f" +-{1.25 * stdev(speeds) / len(speeds) ** 0.5 / median(speeds):.1%}" if len(speeds) > 1 else ""


def best_speeds(
    command: list[str], settings: dict[str, list[str]], rows: list[str], n_repeats: int
) -> dict[str, float]:
    """`settings` gives the rows to measure with each set of flags."""
    best = dict.fromkeys(rows, 0.0)
    for flags, offered in settings.items():
        if wanted := [row for row in offered if row in rows]:
            with running([*command, *flags.split()]) as client:
                measure(client, WARM_UP)
                for row in wanted:
                    case, prompts = CASES[ROWS[row][0]]._replace(n_repeats=1), random.Random(row)  # both get the same
                    before, start = offload_counters(client), time.monotonic()
                    replies = [measure(client, case, prompts) for _ in range(n_repeats)]
                    speeds = [reply.decode or reply.prefill for reply in replies]
                    best[row] = max(best[row], median(speeds))
                    print(f"{row} {median(speeds):.1f}{luck(speeds)} with {flags!r}", file=sys.stderr)
                    n_chosen, n_missed, n_bytes = offload_counters(client) - before
                    if n_bytes:
                        each, rate = (
                            n_bytes / n_repeats / case.n_clients / 1e6,
                            n_bytes / (time.monotonic() - start) / 1e9,
                        )
                        hits = f"; {n_missed:,.0f} misses, {1 - n_missed / n_chosen:.1%} hits" if n_chosen else ""
                        print(f"    fetched {each:,.0f} MB a request at {rate:.1f} GB/s{hits}", file=sys.stderr)
    return best


def bytes_per_token(model: Path) -> float:
    """The trunk and the head, and of the experts only a token's share."""
    checkpoint = open_checkpoint(model)
    architecture = checkpoint.metadata.string("general.architecture")

    def count(key: str, default: int) -> int:
        return checkpoint.metadata.integer(f"{architecture}.{key}", default)

    unread = [f"blk.{count('block_count', 0) - count('nextn_predict_layers', 0)}."]
    unread += ["token_embd."] * ("output.weight" in checkpoint.tensors)
    share = count("expert_used_count", 1) / count("expert_count", 1)
    read = (info for name, info in checkpoint.tensors.items() if not name.startswith(tuple(unread)))
    return sum(info.n_bytes * (share if "_exps." in info.name else 1) for info in read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--rows", type=lambda text: text.split(","), default=list(ROWS)[:-1], help=", ".join(ROWS))
    parser.add_argument("--llama-drafts", default="3,5,7", help="the draft lengths to try for llama.cpp")
    parser.add_argument("--llama-flags", help=f"default: {LLAMA_FLAGS}, or on a CPU {LLAMA_CPU_FLAGS}")
    parser.add_argument("--llama-draft-flags", default="", help="further ones for when it drafts")
    parser.add_argument("--repeats", type=int, default=N_REPEATS, help="a row is the median of so many replies")
    parser.add_argument("--free-gib", type=float, help="leave only so much of the card free")
    parser.add_argument("--device", choices=["cuda", "cpu", "cuda+cpu"], default="cuda")
    args = parser.parse_args()
    on_cpu = args.device == "cpu"

    prefills = ["prefill", "turn"]
    our_settings = {"--speculative-algorithm none": ["plain"], "": [*DRAFTED, "batch", *prefills]}
    their_settings = {"-np 1": ["plain"], "-np 8 -kvu": ["batch", *prefills]}
    if args.free_gib or on_cpu:  # eight requests' states would not fit
        their_settings = {"-np 1": ["plain", *prefills]}
    for n in args.llama_drafts.split(","):
        their_settings[f"-np 1 --spec-type draft-mtp --spec-draft-n-max {n} {args.llama_draft_flags}"] = DRAFTED
    with nullcontext() if on_cpu else card(args.free_gib) as found:
        command = [sys.executable, "-m", "htserve", "serve", str(args.model), "--device", args.device]
        ours = best_speeds(command, our_settings, args.rows, args.repeats)
        flags = args.llama_flags or (LLAMA_CPU_FLAGS if on_cpu else LLAMA_FLAGS)
        command = [args.llama_server, "-m", str(args.model), *flags.split()]
        theirs = best_speeds(command, their_settings, args.rows, args.repeats)

    place = f"an {found[1]}, which reads {found[0] / 1e9:,.0f} GB/s" if found else f"{usable_cores()} cores"
    print(f"{args.model.name} on {place}\n")
    print("| Case | llama.cpp, tok/s | htserve, tok/s | Ratio |\n|---|---|---|---|")
    for row in args.rows:
        speeds = theirs[row], ours[row]
        cells = [f"{speed:,.{int(speed < 50)}f}" for speed in speeds]
        if found and ROWS[row][0].startswith("decode"):
            share = bytes_per_token(args.model) / found[0]
            cells = [f"{cell} ({speed * share:.0%})" for cell, speed in zip(cells, speeds, strict=True)]
        print(f"| {ROWS[row][1]} | {cells[0]} | {cells[1]} | {ours[row] / theirs[row]:.2f} |")


if __name__ == "__main__":
    main()
