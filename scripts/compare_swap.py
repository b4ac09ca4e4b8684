#!/usr/bin/env python3
"""Time swaps between the models of a folder, in htserve's library and in llama-server's router mode.

    compare_swap.py FOLDER [--llama-server PATH] --free-gib 23

The models take turns at a conversation each. A swap lasts from the request to its first token, and so includes putting
the other model away. A model's first load is left out, since it compiles kernels.

Each request follows a pause, as a person's does. One that came at once would wait up to a second more in htserve, which
keeps a model that long for an agent's next request.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import pynvml
from harness import card, running

LLAMA_FLAGS = "--models-max 1 -fa on -c 16384 -np 1"
PAUSE_SECONDS = 4  # in which htserve also starts the process for its next parked model
N_TOKENS, N_TURN_TOKENS = 2000, 20  # of a conversation at first, and of each further turn


class Swaps:
    def __init__(self, server: str, url: str) -> None:
        self._server, self._http, self._random = server, httpx.Client(base_url=url, timeout=600), random.Random(0)
        self._prompts = {name: self._tokens(N_TOKENS) for name in sorted(self._states())}
        for name in self._prompts:
            self._turn(name)

    def measure(self, n_rounds: int, parks: bool = False) -> None:
        seconds, n_cached = defaultdict(list), {}
        for name in [*self._prompts] * n_rounds:
            if parks:
                self.park(model=name)
            time.sleep(PAUSE_SECONDS)
            row, start = (name, self._states()[name]), time.monotonic()
            n_cached[row] = self._turn(name)
            seconds[row].append(time.monotonic() - start)
        for row, times in seconds.items():
            cells = self._server, *row, f"{statistics.median(times):.2f}", f"{max(times):.2f}", f"{n_cached[row]:,}"
            print(f"| {' | '.join(cells)} |", flush=True)

    def park(self, **which: str) -> None:
        self._http.post("/hibernate", params=which).raise_for_status()

    def _states(self) -> dict[str, str]:
        return {it["id"]: it["status"]["value"] for it in self._http.get("/v1/models").json()["data"]}

    def _tokens(self, count: int) -> list[int]:
        return [self._random.randrange(256, 4000) for _ in range(count)]

    def _turn(self, name: str) -> int:
        """Returns how much of the conversation was still cached."""
        self._prompts[name] += self._tokens(N_TURN_TOKENS)
        reply = self._http.post("/v1/completions", json={"model": name, "prompt": self._prompts[name], "max_tokens": 1})
        if reply.is_error:
            sys.exit(f"{self._server} refused {name}: {reply.text}")
        return reply.json()["timings"]["cache_n"]


def used_mib() -> int:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-server")
    parser.add_argument("--llama-flags", default=LLAMA_FLAGS)
    parser.add_argument("--free-gib", type=float, help="leave only so much of the card free")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Server | Model | From | Median, s | Most, s | Cached tokens |\n|---|---|---|---|---|---|")
    with card(args.free_gib), tempfile.TemporaryDirectory() as snapshots:
        library, n_idle = ["--models-dir", str(args.folder)], used_mib()
        with running([sys.executable, "-m", "htserve", "serve", *library, "--hibernate-dir", snapshots]) as client:
            swaps = Swaps("htserve", client.url)
            swaps.measure(args.rounds)
            swaps.measure(args.rounds, parks=True)
            swaps.park()
            print(f"With every model parked, htserve holds {used_mib() - n_idle} MiB of the card.", file=sys.stderr)
        if args.llama_server:
            with running([args.llama_server, *library, *args.llama_flags.split()]) as client:
                Swaps("llama.cpp", client.url).measure(args.rounds)


if __name__ == "__main__":
    main()
