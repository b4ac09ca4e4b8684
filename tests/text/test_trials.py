"""The process that tries grammars may die at any moment, and never outlives the front."""

import os
import select
import signal
import subprocess
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import pytest

from htserve.text import trials as module
from htserve.text.lark import Rules
from htserve.text.trials import Stopped, Trials

GOOD, BAD = (Rules({}).compile(start) for start in ('"a"', "gone"))
FRONT = f"""
import sys
from pathlib import Path
from htserve.checkpoint import open_checkpoint
from htserve.text.tokenizer import load_tokenizer
from htserve.text.trials import Trials

tokenizer = load_tokenizer(open_checkpoint(Path(sys.argv[1])))
trials = Trials(tokenizer.vocabulary, tokenizer.end_tokens)
trials.fault({GOOD!r})
print(trials._process.pid, flush=True)
input()
"""


@pytest.fixture
def trials(tokenizer):
    with closing(Trials(tokenizer.vocabulary, tokenizer.end_tokens)) as trials:
        assert not trials.fault(GOOD)
        yield trials


def test_a_killed_process_costs_no_verdict(trials):
    for grammar in (GOOD, BAD, GOOD):
        trials._process.kill()
        assert ("gone" in trials.fault(grammar)) == (grammar == BAD)


def test_a_process_that_stalls_within_a_trial_is_replaced(trials, monkeypatch):
    spawn = module._spawn

    def spawn_with_time():
        monkeypatch.undo()
        return spawn()

    monkeypatch.setattr(module, "MAX_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(module, "_spawn", spawn_with_time)
    trials._process.send_signal(signal.SIGSTOP)
    assert "gone" in trials.fault(BAD)


def test_a_process_that_keeps_dying_gives_a_refusal_and_recovers(trials, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "false")
        trials._process.kill()
        with pytest.raises(Stopped, match="died twice"):
            trials.fault(GOOD)
    assert not trials.fault(GOOD)


def test_closing_fails_the_trials_that_are_left(trials):
    trials._process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(4) as pool:
        left = [pool.submit(trials.fault, GOOD) for _ in range(4)]
        trials.close()
    assert all(isinstance(trial.exception(), CancelledError | RuntimeError) for trial in left)
    assert trials._process.wait() == -signal.SIGKILL


def test_a_killed_front_takes_the_process_along_though_it_is_not_reading(checkpoint):
    command = [sys.executable, "-c", FRONT, checkpoint.files[0]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        os.kill(int(front.stdout.readline()), signal.SIGSTOP)
        front.kill()
        assert select.select([front.stdout], [], [], 60)[0] and not front.stdout.read()  # both had it open
