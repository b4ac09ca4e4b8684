import os
import sys

import pytest

from htserve.engine.processes import RANK_COMMAND
from htserve.engine.standby import CARD, Standby

ECHO = sys.executable, "-c", "import json, sys; sys.exit(len(json.load(sys.stdin)))"


def test_a_process_serves_only_its_own_environment_and_only_once():
    standby, (own, other) = Standby(), ({**os.environ, CARD: card} for card in "01")
    standby.prepare(ECHO, [own])
    assert standby.take(other, ["a"]) is None
    standby.prepare(ECHO, [other])  # as another replica does
    assert standby.take(other, ["a"]).wait() == 1
    assert standby.take(own, ["a", "b", "c"]).wait() == 3
    assert standby.take(own, ["a"]) is None


def test_those_that_are_replaced_dead_or_closed_are_not_taken():
    standby, (first, second) = Standby(), ({**os.environ, CARD: "0", "NCCL_P2P_DISABLE": it} for it in "01")
    standby.prepare(ECHO, [first])
    _, replaced = standby._waiting["0"]
    standby.prepare(ECHO, [second])
    assert replaced.returncode is not None and standby.take(first, []) is None
    _, dying = standby._waiting["0"]
    dying.kill()
    dying.wait()
    assert standby.take(second, []) is None
    standby.close()
    standby.prepare(ECHO, [first])
    assert standby.take(first, []) is None


@pytest.mark.slow
def test_a_rank_that_stands_by_ends_with_the_front():
    standby = Standby()
    standby.prepare(RANK_COMMAND, [{**os.environ, CARD: ""}])
    _, process = standby._waiting.pop("")
    process.stdin.close()
    assert process.wait(120) == 0
