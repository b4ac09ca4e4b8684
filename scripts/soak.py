#!/usr/bin/env python3
"""Keeps a server on this machine busy with valid, abandoned and bad requests, and watches its memory.

    scripts/soak.py http://127.0.0.1:8000 --seconds 600 --clients 32

Fails if a valid request is lost, a bad one is not refused, work is left over, or memory grows after the warm-up.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx

MAX_GROWTH = 1.05  # of the last third's peak over the middle third's; the first third fills the pools
QUESTIONS = ["Hello", "Tell me a story.", "What is the capital of France?", "Count from 1 to 20."]
SYSTEM_PROMPTS = ["Be brief.", *(f"Keep rule {n} in mind. " * 12 for n in range(3))]  # long enough to be cached
BAD_BODIES = [b"{", b"[]", b'{"messages": 7}', b'{"temperature": NaN}', b"[" * 5000]
ENDINGS = {  # what only a finished reply holds, whole or streamed
    "/v1/chat/completions": '"completion_tokens"',
    "/v1/completions": '"completion_tokens"',
    "/v1/responses": '"output_tokens"',
    "/v1/messages": '"stop_reason":"',
}


def valid_body(path: str, rng: random.Random) -> dict[str, Any]:
    question, limit = f"{rng.choice(['', rng.random()])} {rng.choice(QUESTIONS)}".strip(), rng.randint(1, 24)
    rules = rng.choice(SYSTEM_PROMPTS)
    messages = [{"role": "system", "content": rules}, {"role": "user", "content": question}]
    body: dict[str, Any] = {"prompt": f"{rules} {question}", "input": messages, "messages": messages}
    body |= {"max_tokens": limit, "max_output_tokens": limit, "temperature": rng.choice([0, 0.8])}
    body |= {"stream": rng.random() < 0.5, "stream_options": {"include_usage": True}}
    extras: list[dict[str, Any]] = [{}, {"n": 2}, {"stop": "e"}, {"regex": f"[a-z]{{{limit}}}{rng.randrange(10**6)}"}]
    return body | rng.choice(extras) if path.endswith("completions") else body


async def one_request(http: httpx.AsyncClient, rng: random.Random) -> str:
    """What came of it. Anything but "served", "abandoned" and "refused" is a fault."""
    path, roll = rng.choice(list(ENDINGS)), rng.random()
    if roll < 0.15:
        reply = await http.post(path, content=rng.choice(BAD_BODIES))
        return "refused" if reply.status_code == 400 else f"a bad request got {reply.status_code}"
    body = valid_body(path, rng)
    if roll < 0.35:
        endless = body | {"ignore_eos": True, "max_tokens": -1, "max_output_tokens": -1}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(http.post(path, json=endless), 10 ** rng.uniform(-2, 1.3))
        return "abandoned"
    reply = await http.post(path, json=body)
    return "served" if reply.is_success and ENDINGS[path] in reply.text else f"lost: {reply.text[-200:]}"


async def client(http: httpx.AsyncClient, seed: int, deadline: float, outcomes: Counter[str]) -> None:
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        try:
            outcomes[await one_request(http, rng)] += 1
        except httpx.HTTPError as error:
            outcomes[f"lost: {error!r}"] += 1


def process_figure(pid: int, name: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


async def soak(url: str, seconds: float, n_clients: int) -> list[str]:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=300, limits=limits, trust_env=False) as http:
        ranks = {f"rank {rank['index']}": rank["pid"] for rank in (await http.get("/status")).json()["ranks"]}
        pids = {"front": process_figure(ranks["rank 0"], "PPid")} | ranks
        peaks = {name: [0, 0, 0] for name in pids}  # resident MiB in each third
        start, outcomes = time.monotonic(), Counter[str]()
        clients = asyncio.gather(*(client(http, seed, start + seconds, outcomes) for seed in range(n_clients)))
        while (third := int(3 * (time.monotonic() - start) / seconds)) < 3:
            for name, pid in pids.items():
                peaks[name][third] = max(peaks[name][third], process_figure(pid, "VmRSS") >> 10)
            await asyncio.sleep(1)
        await clients
        await asyncio.sleep(5)  # for the last cancellations to reach the scheduler
        status = (await http.get("/status")).json()

    print(json.dumps({"requests": outcomes, "tokens": status["tokens"], "peak_mib_by_third": peaks}))
    faults = [outcome for outcome in outcomes if outcome not in ("served", "abandoned", "refused")]
    faults += [f"{name} grew" for name, (_, middle, last) in peaks.items() if last > MAX_GROWTH * middle]
    if status["load"]["running"] or status["load"]["waiting"] or status["kv"]["used_tokens"]:
        faults.append(f"work is left over: {status['load']}, {status['kv']}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=32)
    flags = parser.parse_args()
    sys.exit("\n".join(asyncio.run(soak(flags.url, flags.seconds, flags.clients))) or None)


if __name__ == "__main__":
    main()
