"""Several replicas behind one engine, as real processes around the simulated device."""
# ruff: noqa: F811

import asyncio
import os
import signal

import pytest
from msgspec.structs import replace

from htserve.engine import Engine, Unavailable, supervisor
from htserve.errors import UserError
from htserve.messages import Submit
from tests.engine.test_engine import ENDLESS, SHORT, in_event_loop, is_alive, read, switches, until  # noqa: F401
from tests.scheduling.simulation import answer, make_plan

CHATS = [Submit(0, [topic] * 100, 5) for topic in range(4)]


async def started(hibernate_dir=None, sleep_idle_seconds=None):
    plan = make_plan(device="cpu")
    plans = [replace(plan, ranks=(replace(plan.ranks[0], key=f"cpu-{index}"),)) for index in range(2)]
    engine = Engine(plans, hibernate_dir, sleep_idle_seconds)
    await engine.start()
    return engine


def conditions(engine):
    return [replica.condition for replica in engine.replicas]


async def n_cached_in_next_turn(engine, chat):
    outputs = [output async for output in engine.generate(Submit(0, [*chat.prompt, *answer(chat), 1, 2], 1))]
    return outputs[0].n_cached


@in_event_loop
async def test_conversations_spread_and_find_their_replicas_again_after_a_restart(switches):
    engine = await started(switches)
    for chat in CHATS:
        assert await read(engine.generate(chat)) == answer(chat)
    assert [replica.load.cached_pages for replica in engine.replicas] == [engine.load.cached_pages // 2] * 2
    await engine.sleep()
    assert conditions(engine) == ["asleep"] * 2
    assert await n_cached_in_next_turn(engine, CHATS[3]) >= 100
    await until(lambda: conditions(engine) == ["ready"] * 2)
    await engine.stop()

    engine = await started(switches)
    assert engine.boot == "restored"
    for index in 1, 3, 0, 2:  # taking turns would miss
        assert await n_cached_in_next_turn(engine, CHATS[index]) >= 100
    await engine.stop()


@in_event_loop
async def test_a_killed_replica_loses_only_its_own_requests(switches):
    engine = await started()
    long = replace(ENDLESS, max_tokens=300)
    lost, spared = engine.generate(long), engine.generate(long)
    await anext(lost)
    (switches / "slow-start").touch()
    os.kill(engine.replicas[0].pids[0], signal.SIGKILL)
    with pytest.raises(Unavailable, match=r"Replica 0 failed\. Rank 0 was killed"):
        await read(lost)
    assert (engine.state, conditions(engine)) == ("ready", ["loading", "ready"])
    assert await asyncio.gather(*(read(engine.generate(chat)) for chat in CHATS)) == list(map(answer, CHATS))
    assert await read(spared) == answer(long)

    (switches / "slow-start").unlink()
    await until(lambda: conditions(engine) == ["ready"] * 2)
    assert await read(engine.generate(SHORT)) == answer(SHORT) and engine.replicas[0].load.cached_pages
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_the_server_ends_only_with_its_last_replica(switches, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "MAX_RESTARTS", 0)
    engine = await started()
    failed = asyncio.create_task(engine.failed())
    os.kill(engine.pids[0], signal.SIGKILL)
    await until(lambda: "[replica 0] The ranks keep failing" in caplog.text)
    await engine.sleep()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    assert conditions(engine) == ["failed", "ready"] and not failed.done()
    os.kill(engine.pids[0], signal.SIGKILL)
    assert "keep failing" in await failed
    with pytest.raises(Unavailable, match="keep failing"):
        engine.generate(SHORT)
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_replicas_sleep_together_and_one_that_wakes_is_enough(switches):
    engine = await started(sleep_idle_seconds=0.3)
    await engine.wake()
    (switches / "slow-step").touch()
    busy = engine.generate(SHORT)
    await asyncio.sleep(1)
    assert conditions(engine) == ["ready"] * 2
    (switches / "slow-step").unlink()
    await read(busy)
    await until(lambda: conditions(engine) == ["asleep"] * 2)

    engine.keep_awake(300)
    (switches / "memory-taken-cpu-0").touch()
    await engine.wake()
    assert await asyncio.gather(*(read(engine.generate(chat)) for chat in CHATS)) == list(map(answer, CHATS))
    assert (conditions(engine), await engine.fault()) == (["asleep", "ready"], None)
    await engine.sleep()
    (switches / "memory-taken").touch()
    with pytest.raises(Unavailable, match="holds the memory"):
        await engine.wake()
    assert "holds the memory" in await engine.fault()
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_a_replica_that_cannot_start_stops_the_start(switches):
    (switches / "bad-cpu-1").touch()
    plan = make_plan(device="cpu")
    engine = Engine([plan, replace(plan, ranks=(replace(plan.ranks[0], key="cpu-1"),))])
    engine.spawn()
    pids = engine.pids
    with pytest.raises(UserError, match="The file has changed"):
        await engine.start()
    await engine.stop()
    assert len(pids) == 2 and not any(map(is_alive, pids))
