"""Real ranks on two nodes, which are separate commands on loopback."""

import re
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.models.logprobs import SERVED, complete, completion_error
from tests.serving import cluster, placed, running, serving
from tests.twins import unrounded

SPLIT = "--rank-layer-ratio", "1,1", "--rank-tp-ratio", "1/2,1"
SMALL = "--max-total-tokens", 1024, "--speculative-algorithm", "mtp", "--speculative-num-steps", 2


@contextmanager
def two_hosts(folder):
    """Each has a folder of its own, with its copy of the model and its snapshots."""
    shared, env = cluster()
    first, second = (
        (folder / host / "model.gguf", "--hibernate-dir", folder / host, *shared, *SMALL, *placed(*SPLIT, n_nodes=2))
        for host in "ab"
    )
    planner = unrounded(first[0])
    with running(*second, "--node-rank", 1, env=env) as node, serving(*first, env=env, command=planner) as server:
        yield server, node


def listening_addresses(pid):
    sockets = {link.readlink().name for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]]
    own = [bytes.fromhex(row[1].split(":")[0]) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return {socket.inet_ntoa(address[::-1]) if len(address) == 4 else address.hex() for address in own}


@pytest.mark.slow
def test_two_hosts_give_the_models_logprobs_and_each_parks_its_own_part(tmp_path):
    (tmp_path / "a").mkdir()
    model = models.build(path=tmp_path / "a/model.gguf", **models.CASES["qwen35"])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    prompt = prompt_of(300)
    with two_hosts(tmp_path) as (server, node):
        completion = complete(server, prompt, temperature=0)
        assert completion_error(model, prompt, completion) < SERVED
        status = httpx.get(f"{server.url}/status", trust_env=False).json()
        assert status["speculation"]["drafted"] and [rank["node"] for rank in status["ranks"]] == [0, 1, 1]
        for pid in server.process.pid, status["ranks"][0]["pid"], *re.findall(r"pid (\d+)", node.log):
            assert listening_addresses(pid) == {"127.0.0.1"}
        assert not listening_addresses(node.process.pid)
        httpx.post(f"{server.url}/sleep", trust_env=False, timeout=60).raise_for_status()
        prompt = [*prompt, *completion["choices"][0]["token_ids"]]
        assert complete(server, [*prompt, 7], temperature=0)["usage"]["prompt_tokens_details"]["cached_tokens"] >= 300
    assert [len(list((tmp_path / host).rglob("*.weights"))) for host in "ab"] == [1, 2]

    with two_hosts(tmp_path) as (server, node):
        completion = complete(server, prompt := [*prompt, 8], temperature=0)
        assert "restored start" in server.log and completion["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
        assert completion_error(model, prompt, completion) < SERVED
