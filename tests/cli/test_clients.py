"""The commands that call a running server."""

import io
import json
import socket

import httpx
import pytest

from htserve.cli import main
from htserve.cli.bench import CASES, Case, Speed, measure
from htserve.cli.client import Client
from tests.server.scripted import CONTEXT


@pytest.fixture
def run(front, capsys):
    def run(*arguments, status=0):
        assert main([*arguments, "--url", f"{front.url}/v1/"]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_a_pipe_gets_the_answer_alone_and_no_terminal_commands(front, run, monkeypatch):
    front.ranks.script = "<think>\nHmm.\n</think>\n\nOne\x1b[2J\u2028two."
    assert run("chat", "Count.") == "One[2J\u2028two.\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Two\nlines\xff")))
    run("chat")
    assert "user\nTwo\nlines\ufffd" in front.prompt


def test_a_message_and_piped_text_are_both_sent(front, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"A long text.\n")))
    run("chat", "Sum this up.")
    assert "user\nSum this up.\n\nA long text.\n<|im_end|>" in front.prompt


def test_an_empty_message_is_refused(run):
    assert "is empty" in run("chat", "", status=1)


@pytest.mark.parametrize(("n_tokens", "is_cut"), [(9, False), (CONTEXT, True)])
def test_a_reply_that_fills_the_context_says_so(front, capsys, n_tokens, is_cut):
    front.ranks.script = "7" * n_tokens
    assert main(["chat", "Count.", "--url", front.url]) == 0
    assert ("cut short" in capsys.readouterr().err) == is_cut


def test_a_conversation_remembers_its_turns_and_outlives_a_refusal(front, run, monkeypatch):
    typed = io.StringIO(f"First\n{'7' * 9999}\nSecond\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    assert run("chat").count("Hello there.") == 2
    assert "First<|im_end|>\n<|im_start|>assistant\nHello there.<|im_end|>\n<|im_start|>user\nSecond" in front.prompt


def test_a_conversation_has_a_system_prompt_a_thinking_switch_and_a_fresh_start(front, run, monkeypatch):
    typed = io.StringIO("First\n/clear\n/think on\n/system Be long.\n/etc/hosts is what?\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    run("chat", "--system", "Be brief.", "--thinking", "off")
    first, second = (front.tokenizer.decode(submit.prompt) for submit in front.ranks.submits)
    assert "system\nBe brief." in first and first.endswith("</think>\n\n")
    turns = "system\nBe long.<|im_end|>\n", "user\n/etc/hosts is what?<|im_end|>\n", "assistant\n"
    assert second == "".join(f"<|im_start|>{turn}" for turn in turns)


def test_sleep_status_wake_and_a_refusal(front, run):
    assert run("sleep") == "The server is asleep.\n"
    assert "asleep (cold start)" in run("status")
    assert run("wake") == "The server is ready.\n"
    assert json.loads(run("status", "--json"))["state"] == "ready"
    assert "--hibernate-dir" in run("hibernate", status=1)


def test_bench_reports_each_case_or_why_not(front, run):
    lines = dict(line.split(maxsplit=1) for line in run("bench", "--cases", "decode-8,prefill-4k").splitlines())
    assert all(float(figure) > 0 for figure in lines["decode-8"].split())
    assert "maximum context length" in lines["prefill-4k"]
    assert len({tuple(submit.prompt) for submit in front.ranks.submits}) == 1 + 8 * CASES["decode-8"].n_repeats
    assert "decode-at-30k" in run("bench", "--cases", "nothing", status=1)


def test_speeds_follow_from_the_times(front, monkeypatch):
    monkeypatch.setattr("htserve.cli.bench._times", lambda *_: (10.0, 10.5, 12.5))
    assert measure(Client(front.url), Case(100, 21)) == Speed(prefill=200, decode=10)
    assert measure(Client(front.url), Case(100, 20, n_clients=4)) == Speed(prefill=800, decode=32)


def test_no_server_is_one_line(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["status", "--url", f"127.0.0.1:{closed.getsockname()[1]}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "check --url" in line


@pytest.mark.parametrize("answer", [[], {"ok": True}, {"data": []}])
@pytest.mark.parametrize("command", [["status"], ["sleep"], ["chat", "Hi"], ["bench"]])
def test_another_programs_json_is_one_line(capsys, monkeypatch, command, answer):
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: httpx.Response(200, json=answer))
    assert main(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Check --url" in line
