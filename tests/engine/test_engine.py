"""The engine, with real processes, sockets and rank loops around a simulated device."""

import asyncio
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from htserve.engine import MAX_WAITING, Engine, QueueFull, Unavailable, processes, ranks
from htserve.engine.supervisor import MAX_RESTARTS
from htserve.errors import UserError
from htserve.messages import Constraint, Sampling, Submit
from htserve.runtime.grammars import N_SPARE_GRAMMARS
from tests.scheduling.simulation import answer, make_plan

ROOT = Path(__file__).parents[2]
SHORT = Submit(0, list(range(70)), 20)
ENDLESS = Submit(0, [1, 2, 3], 16_000)


def in_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 300))

    return run


@pytest.fixture
def switches(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(processes, "RANK_COMMAND", (sys.executable, "-m", "tests.engine.simulated_rank", str(tmp_path)))
    monkeypatch.setattr("htserve.engine.supervisor.BACKOFF_SECONDS", 0.1)
    return tmp_path


@pytest.fixture
def temp_dir(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


async def started(hibernate_dir=None, sleep_idle_seconds=None, device="cpu", n_ranks=1):
    engine = Engine(make_plan(device=device, n_ranks=n_ranks), hibernate_dir, sleep_idle_seconds)
    await engine.start()
    return engine


async def read(generation):
    return [token async for output in generation for token in output.tokens]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@in_event_loop
async def test_requests_get_their_own_tokens_and_nothing_is_left_behind(switches, temp_dir):
    engine = await started(n_ranks=2)
    pids = engine.pids
    assert (engine.state, engine.boot, len(pids)) == ("ready", "cold", 2)
    assert [folder.stat().st_mode & 0o777 for folder in temp_dir.iterdir()] == [0o700]

    submits = [Submit(0, SHORT.prompt, 30, Sampling(seed=seed)) for seed in range(9)]
    unread, *others = [engine.generate(submit) for submit in submits]
    assert await asyncio.gather(*map(read, others)) == [answer(submit) for submit in submits[1:]]
    assert await read(unread) == answer(submits[0])

    running = engine.generate(ENDLESS)
    await anext(running)
    await engine.stop()
    with pytest.raises(Unavailable, match="shutting down"):
        await read(running)
    assert not any(map(is_alive, pids)) and not list(temp_dir.iterdir())


@in_event_loop
async def test_cpu_ranks_do_not_spin_and_the_users_openmp_settings_win(switches, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    engine = await started()
    environment = Path(f"/proc/{engine.pids[0]}/environ").read_bytes().split(b"\0")
    assert {b"OMP_WAIT_POLICY=passive", b"OMP_NUM_THREADS=5"} <= set(environment)
    await engine.stop()


@in_event_loop
async def test_siblings_reach_the_scheduler_together(switches):
    engine = await started()
    siblings = [engine.generate(SHORT) for _ in range(3)]
    assert [(await anext(sibling)).n_cached for sibling in siblings] == [0, 69, 69]
    await engine.stop()


@in_event_loop
async def test_a_cancel_ends_the_work_and_a_late_stop_string_trims(switches):
    engine = await started()
    generation = engine.generate(ENDLESS)
    await anext(generation)
    generation.cancel()
    await until(lambda: not engine.load.running)
    assert engine.load.cached_pages < 500

    generation = engine.generate(Submit(0, [9] * 16, 64))
    assert [output.finish async for output in generation][-1] == "length"
    n_pages = engine.load.cached_pages
    generation.cancel(n_kept=16)
    await until(lambda: engine.load.cached_pages == n_pages - 3)
    await engine.stop()


def constrained(grammar):
    return Submit(0, SHORT.prompt, 2, constraint=Constraint(grammar))


def compilations(switches, rank):
    """Each grammar that the rank compiled, and how many it then had."""
    return [tuple(line.split()) for line in (switches / f"compiled-{rank}").read_text().splitlines()]


@in_event_loop
async def test_a_slow_grammar_is_compiled_once_and_holds_up_only_its_own_requests(switches):
    engine = await started(n_ranks=2)
    await read(engine.generate(constrained("quick")))
    (switches / "slow-compile").touch()
    cancelled, *choices = [engine.generate(constrained("slow")) for _ in range(8)]
    waiting = asyncio.gather(*map(read, choices))
    for submit in SHORT, constrained("quick"):
        assert await read(engine.generate(submit)) == answer(submit)
    cancelled.cancel()
    sleeping = asyncio.create_task(engine.sleep())
    await asyncio.sleep(0.1)
    assert not waiting.done() and not sleeping.done()

    (switches / "slow-compile").unlink()
    assert await waiting == [answer(constrained("slow"))] * 7
    await sleeping
    await until(lambda: (switches / "compiled-1").exists() and len(compilations(switches, 1)) > 1)  # none waits for it
    assert compilations(switches, 0) == compilations(switches, 1) == [("quick", "1"), ("slow", "2")]
    await engine.stop()


@in_event_loop
async def test_a_crowd_of_grammars_is_served_from_a_bounded_cache(switches):
    engine = await started(n_ranks=2)
    submits = [constrained(f"grammar-{index}") for index in range(40)]
    assert await asyncio.gather(*(read(engine.generate(submit)) for submit in submits)) == list(map(answer, submits))
    await engine.sleep()
    sizes = [int(size) for _, size in compilations(switches, 0)]
    assert (len(sizes), max(sizes)) == (40, engine.plan.max_running + N_SPARE_GRAMMARS)
    await engine.stop()


@in_event_loop
async def test_the_queue_is_bounded(switches):
    engine = await started()
    generations = [engine.generate(ENDLESS) for _ in range(engine.plan.max_running + MAX_WAITING)]
    with pytest.raises(QueueFull, match=str(MAX_WAITING)):
        engine.generate(SHORT)
    await anext(generations[0])
    for generation in generations:
        generation.cancel()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    await engine.stop()


@in_event_loop
async def test_requests_that_race_sleep_and_wake_are_all_served(switches):
    engine, rng = await started(n_ranks=2), random.Random(0)

    async def cycle():
        for _ in range(50):
            await engine.sleep()
            await asyncio.sleep(rng.random() / 200)
            await engine.wake()

    async def client():
        for _ in range(30):
            await asyncio.sleep(rng.random() / 50)
            assert await read(engine.generate(SHORT)) == answer(SHORT)

    await asyncio.gather(cycle(), cycle(), client(), client())
    await engine.stop()


@in_event_loop
async def test_an_idle_server_sleeps_and_wakes_once_the_memory_is_back(switches):
    engine = await started(sleep_idle_seconds=0.05)
    (switches / "memory-taken").touch()
    await until(lambda: engine.state == "asleep")
    with pytest.raises(Unavailable, match="holds the memory"):
        await read(engine.generate(SHORT))
    assert engine.state == "asleep"
    (switches / "memory-taken").unlink()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    await until(lambda: engine.state == "asleep")
    await engine.stop()


@in_event_loop
async def test_hibernating_lets_requests_finish_and_stopping_parks(switches):
    with pytest.raises(UserError, match="--hibernate-dir"):
        await Engine(make_plan()).hibernate()
    engine = await started(hibernate_dir=switches)
    generation = engine.generate(SHORT)
    await engine.hibernate()
    assert (engine.state, (switches / "pages").read_text()) == ("asleep", "6")
    assert await read(generation) == answer(SHORT)
    await read(engine.generate(Submit(0, [9], 1)))
    await engine.stop()
    assert (switches / "pages").read_text() == "7"


@in_event_loop
async def test_a_ranks_refusal_reaches_the_user_without_a_traceback(switches, capfd, caplog):
    (switches / "bad-file").touch()
    with pytest.raises(UserError, match=r"^The file has changed\.$"):
        await started(n_ranks=2)
    assert "Traceback" not in capfd.readouterr().err + caplog.text


@pytest.mark.parametrize(
    ("rank", "blow", "reason"),
    [
        (0, signal.SIGKILL, "Rank 0 was killed"),
        (1, signal.SIGKILL, "Rank 1 was killed"),
        (1, signal.SIGSTOP, "Rank 1 stalled"),
    ],
)
@in_event_loop
async def test_a_lost_rank_fails_requests_and_is_replaced(switches, monkeypatch, rank, blow, reason):
    monkeypatch.setattr(ranks, "SILENCE_SECONDS", 3)
    engine = await started(n_ranks=2)
    await read(engine.generate(SHORT))
    pids, drafted = engine.pids, engine.load.drafted
    (switches / "slow-step").touch()
    generation = engine.generate(ENDLESS)
    os.kill(pids[rank], blow)
    with pytest.raises(Unavailable, match=reason):
        await read(generation)

    (switches / "slow-step").unlink()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    assert not any(map(is_alive, pids)) and engine.load.drafted == 2 * drafted
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_a_long_step_is_a_stall_on_a_gpu_only(switches, monkeypatch):
    monkeypatch.setattr(ranks, "STALL_SECONDS", 3)
    cpu, gpu = await started(), await started(device="cuda")
    (switches / "slow-step").touch()
    patient = cpu.generate(SHORT)
    with pytest.raises(Unavailable, match="GPU stalled"):
        await read(gpu.generate(SHORT))
    await asyncio.sleep(1)
    await until(lambda: gpu.state == "ready")
    (switches / "slow-step").unlink()
    assert await read(patient) == answer(SHORT)
    await asyncio.gather(cpu.stop(), gpu.stop())


@pytest.mark.slow
@in_event_loop
async def test_cpu_ranks_that_deadlock_are_replaced(switches, monkeypatch):
    monkeypatch.setattr(ranks, "STALL_SECONDS", 3)
    engine = await started(n_ranks=2)
    (switches / "deadlock").touch()
    with pytest.raises(Unavailable, match="none has computed"):
        await read(engine.generate(SHORT))
    (switches / "deadlock").unlink()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_ranks_that_keep_failing_are_given_up(switches, caplog):
    engine = await started()
    (switches / "bug").touch()
    for _ in range(MAX_RESTARTS + 1):
        with pytest.raises(Unavailable, match="KeyError"):
            await read(engine.generate(SHORT))
    assert "keep failing" in await engine.failed()
    with pytest.raises(Unavailable, match="keep failing"):
        engine.generate(SHORT)
    assert "Traceback" in caplog.text and not engine.pids
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_a_request_that_waits_for_a_restart_fails_with_it(switches):
    engine = await started()
    (switches / "bad-file").touch()
    os.kill(engine.pids[0], signal.SIGKILL)
    await until(lambda: engine.state == "loading")
    with pytest.raises(Unavailable, match=r"keep failing\. The file has changed"):
        await read(engine.generate(SHORT))
    await engine.stop()


FRONT = """
import asyncio, sys
from htserve.engine import processes
from tests.engine.test_engine import started

async def main():
    processes.RANK_COMMAND = sys.argv[1:]
    engine = await started(n_ranks=2)
    while len(engine.replicas[0].readings.loading) < 2:
        await asyncio.sleep(0.01)
    print(*engine.pids, flush=True)
    await engine.failed()

asyncio.run(main())
"""


@in_event_loop
async def test_ranks_do_not_outlive_a_killed_front(switches, temp_dir):
    with subprocess.Popen([sys.executable, "-c", FRONT, *processes.RANK_COMMAND], stdout=subprocess.PIPE) as front:
        pids = [int(pid) for pid in front.stdout.readline().split()]
        os.kill(pids[1], signal.SIGSTOP)
        front.kill()
    await until(lambda: not any(map(is_alive, pids)))
    assert not list(temp_dir.iterdir())
