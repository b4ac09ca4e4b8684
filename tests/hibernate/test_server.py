"""Hibernation as a user meets it: through a real server, on the card when there is one."""

import random
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch

from htserve.hibernate.store import Store
from tests.comparing import assert_finite
from tests.hibernate.rig import flip_bit
from tests.serving import HTSERVE, ROOT, serving
from tests.tiers import slow_except

PROMPT = list(range(300, 450))
SMALL = ["--context-length", 512, "--max-total-tokens", 2048, "--max-running-requests", 2]
DRAFTS = ["--speculative-algorithm", "mtp", "--speculative-num-steps", 2]
SPLITS = {"one rank": [], "tensors": ["--rank-tp-ratio", "2,1,1"], "layers": ["--rank-layer-ratio", "1,1"]}


def flags(split="one rank"):
    ratio = SPLITS[split]
    cards = ",".join("0" for _ in ratio[1].split(",")) if ratio else "0"
    return [*SMALL, *DRAFTS, *ratio, *(["--rank-gpu-id", cards] if torch.cuda.is_available() else ["--device", "cpu"])]


def call(server, path, **body):
    """/status and its like are read, and all else is posted."""
    method = "GET" if path in ("/status", "/health", "/metrics", "/v1/models") else "POST"
    response = httpx.request(method, server.url + path, json=body or None, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text + server.log
    return response.text if path == "/metrics" else response.json()


def complete(server, prompt, max_tokens=6):
    """The tokens, their logprobs, and how much of the prompt was cached."""
    fields = {"temperature": 0, "logprobs": 0, "return_token_ids": True}
    answer = call(server, "/v1/completions", prompt=prompt, max_tokens=max_tokens, **fields)
    choice, n_cached = answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert_finite(choice["logprobs"]["token_logprobs"])
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], n_cached


@pytest.mark.parametrize("split", slow_except(SPLITS, "one rank"))
def test_a_conversation_goes_on_after_a_restart(model, folder, split):
    twin = PROMPT[::-1]
    with serving(model, *flags(split), "--hibernate-dir", folder) as server:
        cold = call(server, "/status")
        next_turn = [*PROMPT, *complete(server, PROMPT)[0], 500, 501, 502]
        call(server, "/hibernate")
        parked = call(server, "/status")
        assert (cold["boot"], cold["parked"], parked["state"]) == ("cold", [], "asleep")
        assert parked["parked"][0]["cached_tokens"] >= len(PROMPT)
        shown = subprocess.check_output([*HTSERVE, "status", "--url", server.url], cwd=ROOT, text=True)
        assert "Parked       model.gguf: " in shown

        kept = folder.rename(folder.with_name("kept"))  # the restart gets this moment, not what the exit parks
        expected, fresh = complete(server, next_turn), complete(server, twin)
        assert expected[2] >= len(PROMPT)
        assert server.stop() == 0
    with serving(model, *flags(split), "--hibernate-dir", kept) as server:
        restored = call(server, "/status")
        assert (restored["boot"], restored["kv"]["total_tokens"]) == ("restored", cold["kv"]["total_tokens"])
        assert (complete(server, next_turn), complete(server, twin)) == (expected, fresh)
    assert len(list(folder.glob("snapshot-*/*.weights"))) == len(cold["ranks"]), "a clean shutdown parks"


@pytest.mark.slow
def test_it_also_does_when_the_parked_weights_are_damaged(model, folder):
    with serving(model, *flags(), "--hibernate-dir", folder) as server:
        next_turn = [*PROMPT, *complete(server, PROMPT)[0], 500, 501, 502]
        call(server, "/hibernate")
        kept = folder.rename(folder.with_name("kept"))
        expected = complete(server, next_turn)
    flip_bit(*kept.glob("snapshot-*/*.weights"))
    with serving(model, *flags(), "--hibernate-dir", kept) as server:
        status = call(server, "/status")
        assert (status["boot"], status["saturated_values"]) == ("cold", 0)
        assert complete(server, next_turn) == expected


@pytest.mark.slow
def test_an_idle_server_sleeps_through_polls_and_parks_at_exit(model, folder):
    with serving(model, *flags(), "--hibernate-dir", folder, "--sleep-idle-seconds", 0.2) as server:
        complete(server, PROMPT)
        for _ in range(600):
            if call(server, "/status")["state"] == "asleep":
                break
            time.sleep(0.1)
        for path in "/health", "/metrics", "/v1/models":
            call(server, path)
            assert call(server, "/status")["state"] == "asleep"
    (manifest,) = Store(folder).manifests()
    assert manifest.shards[0].weights and manifest.n_tokens >= len(PROMPT)


def footprint(server):
    """A sleeping rank's open files, and its bytes on the host and the card."""
    call(server, "/sleep")
    process = Path(f"/proc/{call(server, '/status')['ranks'][0]['pid']}")
    n_bytes = int((process / "statm").read_text().split()[1]) * 4096
    if torch.cuda.is_available():
        n_bytes -= torch.cuda.mem_get_info()[0]
    return len(list((process / "fd").iterdir())), n_bytes


@pytest.mark.slow
@pytest.mark.whole_card
def test_fifty_cycles_with_requests_racing_them(model, folder):
    with serving(model, *flags(), "--hibernate-dir", folder) as server:
        expected, _, _ = complete(server, PROMPT, max_tokens=3)
        done = threading.Event()

        def ask(seed):
            rng, answers = random.Random(seed), []
            while not done.wait(rng.uniform(0, 0.2)):
                answers.append(complete(server, PROMPT, max_tokens=3)[0])
            return answers

        def cycle(n_times):
            done.clear()
            with ThreadPoolExecutor() as threads:
                clients = [threads.submit(ask, seed) for seed in range(2)]
                try:
                    for i in range(n_times):
                        call(server, "/hibernate" if i % 5 == 0 else "/sleep")
                        call(server, "/wake")
                finally:
                    done.set()
            answers = [answer for client in clients for answer in client.result()]
            assert answers and all(answer == expected for answer in answers)
            return footprint(server)

        n_files, n_bytes = cycle(10)
        n_files_after, n_bytes_after = cycle(50)
        assert n_files_after == n_files
        assert n_bytes_after - n_bytes < 48 << 20  # a leak of the weights, or of one staging buffer, is far more


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_card_that_is_taken_gives_503_and_a_later_request_succeeds(model):
    with serving(model, *flags()) as server:
        expected, _, _ = complete(server, PROMPT)
        call(server, "/sleep")
        game = torch.empty(torch.cuda.mem_get_info()[0] - (16 << 20), dtype=torch.uint8, device="cuda")
        try:
            refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": PROMPT}, timeout=60, trust_env=False)
        finally:
            del game
            torch.cuda.empty_cache()
        assert refused.status_code == 503 and "Another program holds the memory" in refused.text
        assert complete(server, PROMPT)[0] == expected


@pytest.mark.slow
def test_a_model_that_changes_under_a_sleeping_server(model, folder):
    def health():
        return httpx.get(f"{server.url}/health", trust_env=False).status_code

    with serving(model, *flags(), "--hibernate-dir", folder) as server:
        expected, _, _ = complete(server, PROMPT)
        call(server, "/sleep")
        model.touch()
        assert complete(server, PROMPT)[0] == expected

        call(server, "/sleep")
        flip_bit(model)
        assert health() == 503
        flip_bit(model)
        call(server, "/hibernate")
        flip_bit(model)
        assert health() == 200 and complete(server, PROMPT)[0] == expected, "the snapshot has the weights"

        shutil.rmtree(folder)
        folder.touch()
        assert server.stop() == 1
        assert re.search(r"^\d{4}-\d\d-\d\d [\d:]{8} Stopping on SIGTERM\.$", server.log, re.MULTILINE)
        assert "Exiting.\nhtserve: The server stopped without parking." in server.log
