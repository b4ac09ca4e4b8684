"""`htserve serve` and `htserve plan` as processes: what they refuse, and how a server starts and ends."""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.server.test_load import send
from tests.serving import HTSERVE, ROOT, serving
from tests.text.test_template import LOOPS, TURNS

CPU = ("--device", "cpu")


def htserve(*arguments, python=HTSERVE):
    return subprocess.run([*python, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=300)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "{taken}"], "is in use"),
        (["--port", "70000"], "0 to 65535"),
        (["--rank-tp-ratio", "2,nan"], "'nan' is not a positive number"),
        (["--context-length", "999999"], "--context-length"),
        (["--speculative-algorithm", "mtp"], "ngram"),
        (["--api-key", ""], "empty"),
        (["--allow-host", "chat.example:3000"], "no scheme or port"),
        (["--allow-host", "chat.example,other.example"], "one whole name"),
        (["--chat-template", "{folder}/missing"], "chat template"),
        (["--chat-template", "{folder}/broken"], "template"),
        (["--hibernate-dir", "{folder}/broken"], "--hibernate-dir"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line(model, tmp_path, flags, words):
    (tmp_path / "broken").write_text("{% if %}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], folder=tmp_path) for flag in flags]
        refused = htserve("serve", model, "--port", 0, *CPU, *flags)
    (line,) = refused.stderr.splitlines()
    assert refused.returncode and words in line


def test_plan_takes_the_flags_of_serve_and_imports_nothing_slow(model):
    flags = ["--cards", "RTX 5090,RTX 3080", "--rank-tp-ratio", "1,1", "--context-length", 512, "--port", 1, "--json"]
    planned = htserve("plan", model, *flags, python=[sys.executable, "-X", "importtime", "-m", "htserve"])
    plan = json.loads(planned.stdout)
    assert (plan["context_length"], len(plan["ranks"])) == (512, 2)
    imported = {line.rpartition("|")[2].strip() for line in planned.stderr.splitlines()}
    assert "msgspec" in imported and imported.isdisjoint({"torch", "numpy", "fastapi", "tokenizers", "httpx"})


def test_a_request_made_while_loading_is_served_and_a_signal_ends_everything(model, tmp_path):
    with serving(model, *CPU, "--hibernate-dir", tmp_path, ready=False) as server:
        http = httpx.Client(base_url=server.url, trust_env=False, timeout=300)
        body = {"prompt": "Hi", "ignore_eos": True}
        assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 16
        assert http.get("/health").status_code == 200
        assert http.get("/health", headers={"Origin": "http://127.0.0.1:3000"}).status_code == 403, "not its own page"
        (rank,) = http.get("/status").json()["ranks"]
        with http.stream("POST", "/v1/completions", json=body | {"max_tokens": -1, "n": 64, "stream": True}) as reply:
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in reply.read().decode()
        assert server.process.wait(300) == 0 and "Traceback" not in server.log
    assert not is_alive(rank["pid"])
    assert model.name in htserve("status", "--hibernate-dir", tmp_path).stdout


@pytest.mark.slow
def test_a_signal_while_loading_leaves_no_rank_and_waits_for_no_stalled_client(model):
    with serving(model, *CPU, ready=False) as server, socket.socket() as stalled:
        stalled.connect(("127.0.0.1", httpx.URL(server.url).port))
        stalled.send(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        (rank,) = httpx.get(f"{server.url}/status", trust_env=False, timeout=300).json()["ranks"]
        assert server.stop() == 0 and "Traceback" not in server.log
    assert not is_alive(rank["pid"])


@pytest.mark.slow
def test_a_signal_ends_a_template_that_runs_away(model, tmp_path):
    (tmp_path / "template").write_text(LOOPS + "{{ messages }}")
    with (
        serving(model, *CPU, "--chat-template", tmp_path / "template", ready=False) as server,
        send(server, "/v1/chat/completions", messages=TURNS) as link,
    ):
        short = {"messages": TURNS[:1]}  # by its answer, the long one is being rendered
        assert httpx.post(f"{server.url}/v1/messages/count_tokens", json=short, trust_env=False, timeout=300).is_success
        assert server.stop() == 0
        assert b"shutting down" in link.getresponse().read()
