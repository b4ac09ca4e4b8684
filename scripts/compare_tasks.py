#!/usr/bin/env python3
"""Time htserve and llama.cpp's server, one after the other, on a screenshot or on embeddings.

    synth_gguf.py 27b.gguf --mmproj && compare_tasks.py screenshot 27b.gguf --llama-server PATH
    synth_gguf.py 0.6b.gguf --shape embed-0.6b --quant q8_0 && compare_tasks.py embeddings 0.6b.gguf --llama-server PATH

No request repeats another, so neither server's cache helps.
"""

import argparse
import base64
import io
import random
import statistics
import string
import sys
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from harness import running
from PIL import Image

from htserve.checkpoint.naming import projectors_beside

LLAMA_FLAGS = {
    "screenshot": "-ngl 999 -fa on -c 16384 -b 2048 -ub 2048 -np 1 --cache-ram 0",
    "embeddings": "-ngl 999 -fa on -c 32768 -b 8192 -ub 8192 -np 32 --cache-ram 0 --embeddings",
}
ROUTES = {"screenshot": "/v1/chat/completions", "embeddings": "/v1/embeddings"}
N_WORDS = 200  # of a text to embed


def screenshot(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Flat areas, so that its PNG is about as large as a real one."""
    cells = np.random.default_rng(seed).integers(0, 256, (135, 240, 3), np.uint8)
    Image.fromarray(cells).resize(args.size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is on the screen?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def embeddings(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    letters = random.Random(seed)
    words = ["".join(letters.choices(string.ascii_lowercase, k=3)) for _ in range(args.texts * N_WORDS)]
    texts = [" ".join(words[start : start + N_WORDS]) for start in range(0, len(words), N_WORDS)]
    return {"input": texts, "encoding_format": "base64"}


def timed(command: list[str], route: str, bodies: list[dict[str, Any]]) -> tuple[float, int]:
    """The median seconds of all requests but the first, and the last one's tokens."""
    seconds = []
    with running(command) as client:
        for body in bodies:
            start = time.monotonic()
            reply = httpx.post(client.url + route, json=body, timeout=600).raise_for_status()
            seconds.append(time.monotonic() - start)
    return statistics.median(seconds[1:]), reply.json()["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=ROUTES)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--llama-flags", help="in place of the task's")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), help="of the screenshot")
    parser.add_argument("--texts", type=int, default=256, help="to embed in one request")
    args = parser.parse_args()

    make = screenshot if args.task == "screenshot" else embeddings
    bodies = [make(seed, args) for seed in range(1 + args.repeats)]
    theirs = [args.llama_server, "-m", str(args.model), *(args.llama_flags or LLAMA_FLAGS[args.task]).split()]
    if args.task == "screenshot":
        theirs += "--mmproj", str(projectors_beside(args.model)[0])
    print("| Server | Prompt tokens | Seconds | Tokens a second |\n|---|---|---|---|")
    ours = [sys.executable, "-m", "htserve", "serve", str(args.model)]
    for name, command in ("llama.cpp", theirs), ("htserve", ours):
        seconds, n_tokens = timed(command, ROUTES[args.task], bodies)
        print(f"| {name} | {n_tokens:,} | {seconds:.3f} | {n_tokens / seconds:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
