import os
import sys

import pytest

from htserve.engine.processes import RANK_COMMAND
from htserve.engine.standby import Standby

ECHO = sys.executable, "-c", "import json, sys; sys.exit(len(json.load(sys.stdin)))"


def test_a_process_serves_only_its_own_environment_and_only_once():
    standby, (own, other) = Standby(), ({**os.environ, "CUDA_VISIBLE_DEVICES": card} for card in "01")
    standby.prepare(ECHO, [own])
    assert standby.take(other, ["a"]) is None
    assert standby.take(own, ["a", "b", "c"]).wait() == 3
    assert standby.take(own, ["a"]) is None


def test_those_that_are_replaced_dead_or_closed_are_not_taken():
    standby, (first, second) = Standby(), ({**os.environ, "CUDA_VISIBLE_DEVICES": card} for card in "01")
    standby.prepare(ECHO, [first])
    ((_, replaced),) = standby._waiting
    standby.prepare(ECHO, [second])
    assert replaced.returncode is not None and standby.take(first, []) is None
    ((_, dying),) = standby._waiting
    dying.kill()
    dying.wait()
    assert standby.take(second, []) is None
    standby.close()
    standby.prepare(ECHO, [first])
    assert standby.take(first, []) is None


@pytest.mark.slow
def test_a_rank_that_stands_by_ends_with_the_front():
    standby = Standby()
    standby.prepare(RANK_COMMAND, [dict(os.environ)])
    ((_, process),) = standby._waiting
    process.stdin.close()
    assert process.wait(120) == 0
    standby._waiting.clear()
