#!/usr/bin/env python3
"""Time a model's return to a conversation: after a restart, and after a sleep.

    time_start.py MODEL [--folder /dev/shm] [FLAGS OF SERVE]

A restart lasts from the start of the process to the first token of the conversation's next turn, and a wake from the
request to that token. The first start has no snapshot, and may compile kernels.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import httpx
from harness import running

N_TURN_TOKENS = 20
POLL_SECONDS = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--folder", help="in which to keep the snapshot meanwhile")
    parser.add_argument("--tokens", type=int, default=8000, help="of the conversation")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()

    rng, prompt, rows = random.Random(0), [], defaultdict(list)

    def turn(url: str, row: str, start: float) -> None:
        prompt.extend(rng.randrange(256, 4000) for _ in range(N_TURN_TOKENS if prompt else args.tokens))
        reply = http.post(f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
        rows[row].append((time.monotonic() - start, reply.json()["timings"]["cache_n"]))

    with tempfile.TemporaryDirectory(dir=args.folder) as snapshots, httpx.Client(timeout=600) as http:
        command = [sys.executable, "-m", "htserve", "serve", args.model, "--hibernate-dir", snapshots, *flags]
        for is_restored in [False, *[True] * args.rounds]:
            start = time.monotonic()
            with running(command, POLL_SECONDS) as client:
                turn(client.url, "A restart" if is_restored else "The first start", start)
                http.post(f"{client.url}/sleep").raise_for_status()
                source = "snapshot" if is_restored else "model's file"
                turn(client.url, f"A wake, from the {source}", time.monotonic())

    print("| To the first token after | Median, s | Most, s | Cached tokens |\n|---|---|---|---|")
    for row, runs in rows.items():
        seconds, n_cached = zip(*runs, strict=True)
        print(f"| {row} | {statistics.median(seconds):.2f} | {max(seconds):.2f} | {min(n_cached):,} |")


if __name__ == "__main__":
    main()
