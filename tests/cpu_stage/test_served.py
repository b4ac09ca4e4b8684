"""Real servers with a CPU stage, whose host functions run in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.builders.synthetic import build_quick
from tests.offload.test_served import LONG, SPLITS, complete
from tests.serving import serving

FLAGS = ["--device", "cuda+cpu", "--cpu-offload-gb", 1, "--context-length", 8192, "--max-total-tokens", 16384]


@pytest.mark.gpu
@pytest.mark.parametrize("split", ["one rank", "tensors", "stages"])
def test_replies_are_the_same_with_drafts_and_through_sleep_and_a_restart(tmp_path, split):
    model, flags = build_quick(tmp_path / "model.gguf", noise=0.5, n_layers=8), [*FLAGS, *SPLITS[split]]
    drafting = [*flags, "--speculative-num-steps", 2, "--hibernate-dir", tmp_path / "parked"]

    def plain():
        with serving(model, *flags, "--speculative-algorithm", "none") as server:
            return [complete(server, LONG[:n]) for n in (30, 4500, 4700, 5000)]

    with ThreadPoolExecutor() as threads:
        expected = threads.submit(plain)
        with serving(model, *drafting) as server:
            replies = [complete(server, LONG[:n]) for n in (30, 4500)]
            httpx.post(f"{server.url}/sleep", timeout=300).raise_for_status()
            replies.append(complete(server, LONG[:4700]))
        with serving(model, *drafting) as server:
            replies.append(complete(server, LONG))
            assert "(restored start)" in server.log and "decoded by the CPU" in server.log
    assert [logprobs for logprobs, _ in replies] == [logprobs for logprobs, _ in expected.result()]
    assert replies[-1][1] >= 4500
