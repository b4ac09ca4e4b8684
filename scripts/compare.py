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
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import harmonic_mean, mean, stdev

import httpx
import numpy as np
from harness import card, running

from htserve.checkpoint import open_checkpoint
from htserve.cli.bench import CASES, PROMPT_IDS, WARM_UP, measure, measure_prompts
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
N_TURN_TOKENS = 16


def offload_counters(client: Client) -> np.ndarray:
    """Experts chosen, those missed, and bytes fetched. llama.cpp has none."""
    text = httpx.get(f"{client.url}/metrics").text
    names = "expert_lookups", "expert_misses", "offload_fetched_bytes"
    return np.array(
        [sum(map(float, re.findall(rf"^htserve_{name}_total (\S+)", text, re.MULTILINE))) for name in names]
    )


def speeds_of(client: Client, row: str, n_repeats: int) -> list[float]:
    """Every server gets the same prompts. A long one grows from reply to reply, so that it is computed only once."""
    case, rng, model, speeds = CASES[ROWS[row][0]], random.Random(row), client.model(), []
    for nth in range(n_repeats):
        if not nth or row != "at-30k":
            prompts = [rng.choices(PROMPT_IDS, k=case.n_prompt) for _ in range(case.n_clients)]
        else:
            prompts[0] += rng.choices(PROMPT_IDS, k=N_TURN_TOKENS)
        speed = measure_prompts(client, model, case, prompts)
        speeds.append(speed.decode or speed.prefill)
    return speeds


def luck(speeds: list[float]) -> str:
    """The standard error of their time, as a share of it."""
    times = [1 / speed for speed in speeds]
    return f" +-{stdev(times) / len(times) ** 0.5 / mean(times):.1%}" if len(times) > 1 else ""


def best_speeds(command: list[str], settings: dict[str, list[str]], repeats: dict[str, int]) -> dict[str, float]:
    """`settings` gives the rows that each set of flags is for, and `repeats` those that are wanted."""
    best = dict.fromkeys(repeats, 0.0)
    for flags, offered in settings.items():
        if wanted := [row for row in offered if row in repeats]:
            with running([*command, *flags.split()]) as client:
                measure(client, WARM_UP)
                for row in wanted:
                    before, start = offload_counters(client), time.monotonic()
                    speeds = speeds_of(client, row, repeats[row])
                    best[row] = max(best[row], speed := harmonic_mean(speeds))
                    print(f"{row} {speed:.1f}{luck(speeds)} with {flags!r}", file=sys.stderr)
                    n_chosen, n_missed, n_bytes = offload_counters(client) - before
                    if n_bytes:
                        each = n_bytes / len(speeds) / CASES[ROWS[row][0]].n_clients / 1e6
                        rate = n_bytes / (time.monotonic() - start) / 1e9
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
    parser.add_argument("--repeats", type=int, default=3, help="a row is the tokens of so many replies over their time")
    parser.add_argument("--drafted-repeats", type=int, help="for one request with drafts, whose luck varies by 7%%")
    parser.add_argument("--batch-repeats", type=int, help="for eight at once, where it varies by 4%%")
    parser.add_argument("--kernel-arch", help="time htserve again with this older card's kernels, such as sm_86")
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
    for_luck = dict.fromkeys(DRAFTED, args.drafted_repeats) | {"batch": args.batch_repeats}
    repeats = {row: for_luck.get(row) or args.repeats for row in args.rows}
    with nullcontext() if on_cpu else card(args.free_gib) as found:
        command = [sys.executable, "-m", "htserve", "serve", str(args.model), "--device", args.device]
        ours = {"htserve": best_speeds(command, our_settings, repeats)}
        if arch := args.kernel_arch:
            ours[f"As {arch}"] = best_speeds(["env", f"HTSERVE_KERNEL_ARCH={arch}", *command], our_settings, repeats)
        flags = args.llama_flags or (LLAMA_CPU_FLAGS if on_cpu else LLAMA_FLAGS)
        command = [args.llama_server, "-m", str(args.model), *flags.split()]
        theirs = best_speeds(command, their_settings, repeats)

    print(f"{args.model.name} on {found[1] if found else f'{usable_cores()} cores'}\n")
    print("| Case | llama.cpp, tok/s |", *(f"{name}, tok/s | Ratio |" for name in ours))
    print("|---" * (2 + 2 * len(ours)) + "|")
    share = bytes_per_token(args.model) / found[0] if found else 0

    def cell(row: str, speed: float) -> str:
        of_bandwidth = f" ({speed * share:.0%})" if share and ROWS[row][0].startswith("decode") else ""
        return f"{speed:,.{int(speed < 50)}f}{of_bandwidth}"

    for row in args.rows:
        cells = (f"{cell(row, own[row])} | {own[row] / theirs[row]:.2f} |" for own in ours.values())
        print(f"| {ROWS[row][1]} | {cell(row, theirs[row])} |", *cells)


if __name__ == "__main__":
    main()
