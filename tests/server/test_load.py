"""Clients that leave, stall or crowd in; sleep; and what the server says of itself."""

import http.client
import json
import logging
import socket
import threading
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from htserve.engine import MAX_WAITING
from htserve.messages import Loading
from htserve.server.lanes import LONG_CHARS, N_SHORT_THREADS, is_long
from htserve.text.conversation import Conversation, JsonSchema, Message, Tool
from htserve.text.infill import Gap
from tests.server.scripted import N_CACHED, wait_until


def send(front, path="/v1/completions", **fields):
    """Sends a request on a connection of its own, and reads nothing."""
    link = http.client.HTTPConnection(front.url.removeprefix("http://"), timeout=60)
    link.request("POST", path, json.dumps({"prompt": "Hi there"} | fields))
    return closing(link)


def complete(front, **fields):
    return front.http.post("/v1/completions", json={"prompt": "Hi there"} | fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", ["", "Hello"])
def test_a_client_that_leaves_cancels_its_work(front, stream, script):
    front.ranks.script, front.ranks.ending = script, "hang"
    with send(front, stream=stream, n=2):
        wait_until(lambda: len(front.ranks.submits) == 2)
        assert not front.ranks.cancels
    wait_until(lambda: len(front.ranks.cancels) == 2)


def test_a_full_queue_refuses_the_whole_request_and_then_recovers(front):
    front.ranks.script, front.ranks.ending = "", "hang"
    room = front.engine.plan.max_running + MAX_WAITING
    with ExitStack() as stack:
        for n in (128, 128, room - 257):
            stack.enter_context(send(front, n=n))
        wait_until(lambda: len(front.ranks.submits) == room - 1)
        refused = complete(front, n=2, stream=True)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert refused.headers["Retry-After"]
        front.ranks.ending = "stop"
        assert complete(front).is_success, "the refused request gave its one place back"
    wait_until(lambda: len(front.ranks.cancels) == room - 1)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_grammars_that_wait_for_their_trials_hold_up_no_other_request(front, monkeypatch, path):
    n_threads, waiting, tried = N_SHORT_THREADS, [], threading.Event()
    messages = [{"role": "user", "content": "Hi"}]

    def fault(_, grammar):
        waiting.append(grammar)
        tried.wait()
        return "too slow"

    monkeypatch.setattr("htserve.text.trials.Trials.fault", fault)
    with ExitStack() as stack:
        stack.callback(tried.set)
        for _ in range(n_threads):
            stack.enter_context(send(front, path, messages=messages, regex="a"))
        wait_until(lambda: len(waiting) == n_threads)
        assert front.http.post(path, json={"prompt": "Hi", "messages": messages}).is_success


def test_long_texts_are_counted_one_at_a_time_and_hold_up_no_other_request(front, monkeypatch):
    encode, counting, finish = front.tokenizer.encode_quoted, [], threading.Event()

    def slow_for_long_texts(text, *places, **options):
        if len(text) > LONG_CHARS:
            counting.append(text)
            finish.wait()
        return encode(text, *places, **options)

    def messages(text):
        return [{"role": "user", "content": text}]

    monkeypatch.setattr(front.tokenizer, "encode_quoted", slow_for_long_texts)
    with ExitStack() as stack:
        stack.callback(finish.set)
        long = {"messages": messages("word " * 15_000), "prompt": "word " * 15_000}
        links = [
            stack.enter_context(send(front, path, **long)) for path in ["/v1/messages/count_tokens", "/tokenize"] * 3
        ]
        wait_until(lambda: counting)
        for path in "/v1/messages/count_tokens", "/v1/chat/completions", "/tokenize":
            assert front.http.post(path, json={"messages": messages("Hi"), "prompt": "Hi"}).is_success
        assert len(counting) == 1
        finish.set()
        assert [link.getresponse().status for link in links] == [200] * 6


@pytest.mark.parametrize("n_chars", [100, LONG_CHARS + 1])
def test_a_request_is_long_wherever_its_text_lies(n_chars):
    text = "a" * n_chars
    requests = [
        [[7] * n_chars],
        ["a"] * n_chars,
        Gap("", text),
        Conversation((Message("user", "Hi"), Message("assistant", reasoning=text))),
        Conversation((), (Tool("f", parameters={"properties": {text: {}}}),)),
        Conversation((), output_format=JsonSchema({"enum": [text]})),
    ]
    assert {is_long(request) for request in requests} == {n_chars > LONG_CHARS}


def test_comments_keep_a_silent_stream_alive(front, monkeypatch):
    monkeypatch.setattr("htserve.server.wire.KEEP_ALIVE_SECONDS", 0.01)
    front.ranks.script, front.ranks.ending = "", "hang"
    with send(front, stream=True) as link, link.getresponse() as reply:
        assert [reply.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    wait_until(lambda: front.ranks.cancels)


def test_a_stalled_reader_holds_nobody_up_and_loses_nothing(front):
    before = front.http.get("/status").json()["tokens"]["generated"]
    with send(front, stream=True, n=4, max_tokens=2000, ignore_eos=True, return_token_ids=True) as link:
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: front.http.get("/status").json()["tokens"]["generated"] == before + 8000)
        assert complete(front).is_success
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        lines = link.getresponse().read().splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 8000


def test_health_reports_progress_until_the_server_can_serve(front, monkeypatch):
    assert front.http.get("/health").status_code == 200
    monkeypatch.setattr(front.supervisor, "state", "loading")
    assert front.http.get("/health").json()["loading"] == {"stage": "starting", "fraction": 0}
    monkeypatch.setattr(front.supervisor.readings, "loading", {0: Loading(0, "weights", 0.25)})
    reply = front.http.get("/health")
    assert (reply.status_code, reply.json()["loading"]) == (503, {"stage": "weights", "fraction": 0.25})


def test_only_generation_wakes_and_a_failed_wake_is_a_503(front):
    assert front.http.post("/sleep").json() == {"state": "asleep"}
    for path in ("/", "/health", "/status", "/metrics", "/v1/models"):
        assert front.http.get(path).is_success
    assert front.http.post("/tokenize", json={"prompt": "Hi"}).is_success
    assert front.ranks.controls == ["sleep"]

    front.ranks.control_error = "Another program holds the card's memory."
    refused = complete(front, stream=True)
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, front.ranks.control_error)
    assert front.http.get("/health").status_code == 503
    front.ranks.control_error = None
    assert complete(front).is_success and front.http.get("/status").json()["state"] == "ready"


def test_status_metrics_and_log_agree_with_the_usage(front, caplog):
    before = front.http.get("/status").json()["tokens"]
    with caplog.at_level(logging.INFO, "htserve"):
        usage = complete(front).json()["usage"]
    added = {"prompt": usage["prompt_tokens"], "cached": N_CACHED, "generated": usage["completion_tokens"]}
    status = front.http.get("/status").json()
    families = text_string_to_metric_families(front.http.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    for name, count in added.items():
        assert status["tokens"][name] == samples[f"htserve_{name}_tokens_total"] == before[name] + count
    assert (status["speculation"]["drafted"], status["speculation"]["accepted"]) == (10, 7)
    assert [(rank["uuid"], rank["pid"]) for rank in status["ranks"]] == [("cpu-0", 4321)]
    (line,) = [record.message for record in caplog.records if record.name == "htserve"]
    assert line.startswith(f"completions stop: {added['prompt']} in ({N_CACHED} cached), {added['generated']} out")
