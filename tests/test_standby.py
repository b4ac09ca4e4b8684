import os
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from htserve.children import child_environment
from htserve.engine import processes
from htserve.planning import parse_cards
from htserve.standby import RANK_COMMAND, Standby
from tests.scheduling.simulation import make_plan

ECHO = sys.executable, "-c", "import json, sys; own, words = json.load(sys.stdin); sys.exit(int(own['N']) + len(words))"


def test_one_waits_for_each_card_and_hears_its_variables_and_arguments():
    standby = Standby()
    for card in "010":  # as replicas do
        standby.prepare(ECHO, [card])
    assert standby.take(RANK_COMMAND, {}, []) is None
    assert standby.take(ECHO, {"N": "10"}, ["a"]).wait() == 11
    assert standby.take(ECHO, {"N": "20"}, ["a", "b", "c"]).wait() == 23
    assert standby.take(ECHO, {"N": "0"}, []) is None


def test_a_model_on_the_cpu_adds_none_to_that_of_a_card(monkeypatch):
    """A library has set RAM aside for no more."""
    monkeypatch.setattr(processes, "RANK_COMMAND", ("sleep", "60"))
    monkeypatch.setattr(processes, "_spawn", lambda environment, arguments: subprocess.Popen(["true"]))
    standby, plan = Standby(), make_plan(device="cpu")
    for card in None, *parse_cards("RTX 3090"):
        ranks = processes.Processes(replace(plan, ranks=(replace(plan.ranks[0], card=card),)), 0, None, standby)
        ranks.prepare_successors()
        ranks.kill()
        assert len(standby._waiting) == 1
    standby.close()


def test_those_that_are_dead_or_closed_are_not_taken():
    standby = Standby()
    standby.prepare(ECHO, "01")
    dying, closed = standby._waiting
    dying.kill()
    dying.wait()
    assert standby.take(ECHO, {}, []) is None
    standby.close()
    standby.prepare(ECHO)
    assert closed.returncode is not None and standby.take(ECHO, {}, []) is None


def test_the_ram_that_they_hold_is_known(tmp_path):
    hog = f"import sys; held = b'x' * (64 << 20); open({str(tmp_path / 'full')!r}, 'w'); sys.stdin.read()"
    standby = Standby()
    standby.prepare((sys.executable, "-c", hog))
    while not (tmp_path / "full").exists():
        time.sleep(0.01)
    assert 64 << 20 < standby.n_bytes < 96 << 20
    standby.close()
    assert standby.n_bytes == 0


def test_a_rank_that_stands_by_ends_with_the_front():
    standby = Standby()
    standby.prepare()
    process = standby._waiting.pop()
    process.stdin.close()
    assert process.wait(120) == 0


def run(code, **variables):
    subprocess.run([sys.executable, "-c", code], env=child_environment(**variables), check=True)


def test_what_runs_ahead_of_the_slow_imports_needs_none_of_them():
    run(
        "import sys, htserve.cli.launch; assert 'htserve.planning' not in sys.modules\n"
        "import htserve.runtime.__main__; assert not {'torch', 'numpy'} & sys.modules.keys()"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["torch._meta_registrations.register_meta", "assert torch.broadcast_shapes((1, 2), (3, 1)) == (3, 2)"]
)
def test_what_a_rank_leaves_out_of_torch_comes_when_it_is_asked_for(use):
    run(
        "import sys; from htserve.runtime.imports import import_rank; import_rank()\n"
        "assert 'torch' in sys.modules and 'torch._refs' not in sys.modules\n"
        f"import torch; {use}; assert 'torch._refs' in sys.modules"
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_bytecode_goes_to_the_cache_only_if_torch_cannot_have_its_own(tmp_path, is_compiled):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    if is_compiled:
        run("import torch", **variables, PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX="")
    front = (
        "import subprocess; from htserve.children import *; keep_bytecode()\n"
        "subprocess.run([sys.executable, '-c', 'import torch'], env=child_environment(), check=True)"
    )
    run(front, **variables, PYTHONDONTWRITEBYTECODE="1", PYTHONPYCACHEPREFIX="")
    places = [path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("**/torch/**/*.pyc")]
    assert places == ["torch" if is_compiled else "cache"]
