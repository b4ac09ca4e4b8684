"""Nodes as separate commands on loopback, around the simulated device."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import zmq
from msgspec import Raw, msgpack

from htserve.cli.cluster import SOURCES
from htserve.engine.hosts.wire import Hello, Pulse, Terms
from tests.builders.synthetic import Shape, build_header
from tests.engine.test_engine import is_alive
from tests.server.scripted import wait_until
from tests.serving import HTSERVE, ROOT, cluster, running

SIMULATED = """
import sys
from htserve.cli import main
from htserve.engine import processes
from htserve.engine.hosts import wire
processes.RANK_COMMAND = sys.executable, "-m", "tests.engine.simulated_rank", sys.argv.pop(1)
wire.SILENCE_SECONDS = 3
sys.exit(main())
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = Shape(4, 256, 256, 2, 1, 64, 1, 2, 64, 600, 8192)
    return build_header(tmp_path_factory.mktemp("model") / "model.gguf", shape=shape, quant="Q8_0")


class Nodes:
    def __init__(self, model, switches, stack):
        self._model, self.switches, self._stack = model, switches, stack
        self.flags, self.env = cluster()
        self.port = int(self.flags[-1].split(":")[1])

    def start(self, number, *flags, model=None, **env):
        flags = *self.flags, "--node-rank", number, "--device", "cpu", *flags
        command = [sys.executable, "-c", SIMULATED, str(self.switches)]
        return self._stack.enter_context(running(model or self._model, *flags, env=self.env | env, command=command))


@pytest.fixture
def nodes(model, tmp_path):
    with ExitStack() as stack:
        yield Nodes(model, tmp_path, stack)


def client_of(first):
    return httpx.Client(base_url=first.wait_for(r"is ready at (\S+) ")[1], trust_env=False, timeout=60)


def complete(http):
    return http.post("/v1/completions", json={"prompt": [1, 2, 3], "max_tokens": 4, "seed": 1})


def rank_pid(node):
    return int(re.findall(r"Started rank 1 \(pid (\d+)\)", node.log)[-1])


def stream_through(http, blow):
    """The last line of a reply that is under way when the blow falls."""
    body = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as reply:
        lines = filter(None, reply.iter_lines())
        next(lines)
        blow()
        return next(line for line in lines if "error" in line)


def wait_until_ready(http):
    wait_until(lambda: http.get("/health").status_code == 200)


def test_a_silence_is_as_long_as_by_the_clock_unless_the_listener_was_suspended():
    now = 0.0
    pulse, silence = Pulse(lambda: now), 0.0
    while now < 10:
        now += 0.1
        silence += pulse.beat()
    assert silence == pytest.approx(10, abs=0.3)
    now += 3600
    assert pulse.beat() <= 0.5


def test_nodes_compare_every_kind_of_source():
    files = [path for path in (ROOT / "htserve").rglob("*.*") if not {"__pycache__", "page"} & set(path.parts[-2:])]
    assert {path.suffix for path in files} == SOURCES


def test_a_lost_node_fails_requests_by_name_and_the_cluster_recovers(nodes):
    second = nodes.start(1)
    second.wait_for(rf"Waiting for node 0 at 127.0.0.1:{nodes.port}")
    http = client_of(nodes.start(0))
    expected, pid = complete(http).json()["choices"], rank_pid(second)
    assert [(rank["node"], bool(rank["pid"])) for rank in http.get("/status").json()["ranks"]] == [(0, 1), (1, 0)]

    assert "Node 1 was lost: its connection closed" in stream_through(http, second.process.kill)
    wait_until(lambda: http.get("/health").json()["loading"]["stage"] == "waiting for node 1" and not is_alive(pid))
    refusal = complete(http)
    assert refusal.status_code == 503 and "waiting for node 1" in refusal.text
    nodes.start(1)
    wait_until_ready(http)
    assert complete(http).json()["choices"] == expected


@pytest.mark.slow
def test_a_silent_node_a_dead_rank_and_a_new_node_0_are_all_survived(nodes):
    first = nodes.start(0)
    first.wait_for("Waiting for node 1 to join")
    second, http = nodes.start(1), client_of(first)
    assert "has not answered for 3 s" in stream_through(http, lambda: second.process.send_signal(signal.SIGSTOP))
    second.process.send_signal(signal.SIGCONT)
    second.wait_for("had given this node up")
    wait_until_ready(http)
    assert "Node 1: Rank 1 was killed" in stream_through(http, lambda: os.kill(rank_pid(second), signal.SIGKILL))
    wait_until_ready(http)

    pid = rank_pid(second)
    assert first.stop() == 0
    wait_until(lambda: not is_alive(pid))
    assert complete(client_of(nodes.start(0))).status_code == 200
    assert second.stop() == 0 and not is_alive(rank_pid(second)) and "Traceback" not in second.log


@pytest.mark.slow
def test_a_node_that_keeps_leaving_is_not_given_up_and_one_lost_in_sleep_is_awaited(nodes):
    second, http = nodes.start(1), client_of(nodes.start(0))
    for asleep in False, False, False, False, True:
        if asleep:
            http.post("/sleep").raise_for_status()
        second.stop()
        wait_until(lambda: "waiting for node 1" in complete(http).text)
        second = nodes.start(1)
        wait_until(lambda: complete(http).status_code == 200)


@pytest.mark.slow
def test_what_differs_is_refused_by_name_on_both_sides(nodes, model, tmp_path):
    first = nodes.start(0, "--rank-layer-ratio", "3,1")
    copy = Path(shutil.copy(model, tmp_path / "another name.gguf"))
    other = tmp_path / "model.gguf"
    other.write_bytes(model.read_bytes()[:-1] + b"\1")
    shutil.copytree(ROOT / "htserve", tmp_path / "newer/htserve")
    with (tmp_path / "newer/htserve/errors.py").open("a") as source:
        source.write("# changed\n")
    newer = {"PYTHONPATH": str(tmp_path / "newer"), "PYTHONSAFEPATH": "1"}
    for node, reason in [
        (nodes.start(1), "--rank-layer-ratio is not given there and 3,1 on node 0"),
        (nodes.start(1, "--rank-layer-ratio", "3,1", model=other), "the model's hash is"),
        (nodes.start(1, "--rank-layer-ratio", "3,1", **newer), "htserve's version is"),
    ]:
        assert node.process.wait(60) == 1 and reason in node.log and reason in first.log

    nodes.start(1, "--rank-layer-ratio", "3,1", model=copy)
    http = client_of(first)
    nodes.start(1, "--rank-layer-ratio", "3,1").wait_for("Another node has --node-rank 1")
    assert complete(http).status_code == 200 and "was lost" not in first.log


@pytest.mark.slow
def test_a_peer_without_the_key_gets_nothing(nodes):
    first = nodes.start(0)
    first.wait_for("Waiting for node 1")
    stranger = nodes.start(1, HTSERVE_CLUSTER_KEY="the wrong key, long enough")
    assert stranger.process.wait(60) == 1 and "does not accept this node's $HTSERVE_CLUSTER_KEY" in stranger.log

    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(f"tcp://127.0.0.1:{nodes.port}")
        plain.send(msgpack.encode(Hello(1, Terms({}), Raw(msgpack.encode(None)))))
        assert not plain.poll(500)  # had it been read, it would have been refused for its terms
    assert "did not prove the cluster's key" in first.log and not re.search("has joined|Refused", first.log)
    nodes.start(1)
    assert complete(client_of(first)).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "key", "refusal"),
    [
        ("--nnodes 2 --dist-init-addr 127.0.0.1:1", "short", "needs $HTSERVE_CLUSTER_KEY"),
        ("--nnodes 2 --dist-init-addr 0.0.0.0:1", "k" * 16, "not the first IPv4 address of any interface"),
        ("--nnodes 2 --dist-init-addr nowhere", "", "with a port"),
        ("--nnodes 2", "", "need both"),
        ("--node-rank 1", "", "numbered from 0"),
        ("--nnodes 2 --dist-init-addr 127.0.0.1:1 --dp-size 2", "", "no library or --dp-size"),
        ("--nnodes 2 --dist-init-addr 127.0.0.1:1 --enable-dp-attention", "", "only stages cross hosts"),
    ],
)
def test_bad_flags_are_refused_at_once(model, flags, key, refusal):
    command, env = [*HTSERVE, "serve", model, "--port", "0", *flags.split()], os.environ | {"HTSERVE_CLUSTER_KEY": key}
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode and refusal in result.stderr and "Traceback" not in result.stderr
