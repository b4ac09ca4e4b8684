"""Real servers that offload, under every split, against the same servers with everything on the card."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from htserve.planning import room
from tests.builders.synthetic import build_quick
from tests.offload.spilling import spilling
from tests.serving import serving

SPLITS = {
    "one rank": ["--rank-gpu-id", "0"],
    "tensors": ["--rank-gpu-id", "0,0", "--rank-tp-ratio", "2,1"],
    "context": ["--rank-gpu-id", "0,0", "--rank-tp-ratio", "2,1", "--rank-kv-ratio", "1,2"],
    "stages": ["--rank-gpu-id", "0,0", "--rank-layer-ratio", "1,1"],
}
FLAGS = ["--context-length", 8192, "--max-total-tokens", 16384, "--max-running-requests", 4]
FLAGS += ["--speculative-num-steps", 2]
LONG = [256 + (7 * i * i) % 600 for i in range(5000)]  # more than a chunk


def complete(server, prompt):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0.8, "seed": 1, "logprobs": 0}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).json()
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize("split", SPLITS)
def test_replies_are_the_same_through_sleep_and_a_restart(tmp_path, split):
    """All that can be is offloaded: the embedding, the experts and every other sublayer."""
    model = build_quick(tmp_path / "model.gguf", noise=0.5, n_experts=32, ffn=64)
    offloading = [sys.executable, "-m", "tests.offload.test_served"]
    flags = [*FLAGS, *SPLITS[split]]

    def resident():
        with serving(model, *flags) as server:
            return [complete(server, LONG[:n]) for n in (30, 4500, 4700, 5000)]

    with ThreadPoolExecutor() as threads:
        expected = threads.submit(resident)
        with serving(model, *flags, "--hibernate-dir", tmp_path / "parked", command=offloading) as server:
            replies = [complete(server, LONG[:n]) for n in (30, 4500)]
            httpx.post(f"{server.url}/sleep", timeout=300).raise_for_status()
            replies.append(complete(server, LONG[:4700]))
            status, metrics = httpx.get(f"{server.url}/status").json(), httpx.get(f"{server.url}/metrics").text
        with serving(model, *flags, "--hibernate-dir", tmp_path / "parked", command=offloading) as server:
            replies.append(complete(server, LONG))
            assert "(restored start)" in server.log
    assert replies == expected.result() and replies[-1][1] >= 4500
    assert 0 < status["offload"]["hit_rate"] < 1 and all(rank["host_bytes"] for rank in status["ranks"])
    assert "htserve_offload_fetched_bytes_total" in metrics and status["offload"]["fetched_bytes"] > 0


if __name__ == "__main__":
    make_plan = room.make_plan
    with mock.patch.object(room, "make_plan", lambda *given, **named: spilling(make_plan(*given, **named), 1.0)):
        runpy.run_module("htserve", run_name="__main__")
