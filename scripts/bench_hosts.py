#!/usr/bin/env python3
"""Counts the bytes that a cluster sends between its hosts. Run it on node 0, while nothing else uses the interface.

    scripts/bench_hosts.py http://127.0.0.1:8000 eth0

The counts are the interface's own, in both directions, with all headers and pings.
"""

import argparse
import random
import time
from pathlib import Path

import httpx

N_PROMPT, N_REPLY = 1024, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("interface")
    args = parser.parse_args()
    http = httpx.Client(base_url=args.url, trust_env=False, timeout=None)

    def crossed() -> int:
        rows = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
        counters = rows[args.interface].split()
        return int(counters[0]) + int(counters[8])

    def request(n_prompt: int, n_reply: int) -> tuple[int, int]:
        """Its bytes, and how many of its tokens were accepted drafts."""
        before, accepted = crossed(), http.get("/status").json()["speculation"]["accepted"]
        body = {"prompt": random.choices(range(256), k=n_prompt), "max_tokens": n_reply, "ignore_eos": True}
        http.post("/v1/completions", json=body).raise_for_status()
        return crossed() - before, http.get("/status").json()["speculation"]["accepted"] - accepted

    before = crossed()
    time.sleep(5)
    print(f"idle: {(crossed() - before) / 5:,.0f} bytes a second")
    n_bytes, _ = request(N_PROMPT, 1)
    print(f"prefill: {n_bytes:,} bytes for {N_PROMPT} tokens, {n_bytes / N_PROMPT:,.0f} each")
    n_bytes, n_accepted = request(1, N_REPLY)
    print(f"decode: {n_bytes / (N_REPLY - n_accepted):,.0f} bytes a step, {n_bytes / N_REPLY:,.0f} a token")


if __name__ == "__main__":
    main()
