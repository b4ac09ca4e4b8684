"""What happens to a server that runs for months: its folders, its model and its ranks change under it."""

import asyncio
import logging
import os
import shutil
import signal
from unittest import mock

import pytest
from msgspec.structs import replace

from htserve.engine import Engine, Unavailable
from htserve.errors import UserError
from htserve.messages import Submit
from tests.engine.test_engine import SHORT, in_event_loop, read, started, switches, temp_dir, until
from tests.scheduling.simulation import answer, make_plan

__all__ = ["switches", "temp_dir"]

WEIGHTS, OTHERS = b"weights" * 100, b"WEIGHTS" * 100


@pytest.fixture
def model(switches):
    (switches / "model.gguf").write_bytes(WEIGHTS)
    return switches / "model.gguf"


async def serving(model):
    engine = Engine(replace(make_plan(device="cpu"), files=(str(model),)))
    await engine.start()
    await asyncio.gather(*engine._model._hashes.values())
    return engine


async def kill_rank(engine):
    pids = engine.pids
    os.kill(pids[0], signal.SIGKILL)
    await until(lambda: engine.pids != pids)


async def serves(engine):
    return await read(engine.generate(SHORT)) == answer(SHORT)


def swap(path, content):
    """As a download does."""
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


@in_event_loop
async def test_a_restart_that_cannot_spawn_is_tried_again_and_then_given_up(switches, temp_dir, caplog):
    engine = await started()
    shutil.rmtree(temp_dir)
    await kill_rank(engine)
    await until(lambda: "cannot start" in caplog.text)
    temp_dir.mkdir()
    assert await serves(engine)

    shutil.rmtree(temp_dir)
    await kill_rank(engine)
    assert "keep failing. The ranks cannot start" in await engine.failed()
    await engine.stop()


@in_event_loop
async def test_a_folder_that_is_removed_while_the_ranks_start_is_noticed(switches, temp_dir):
    engine = Engine(make_plan())
    engine.spawn()
    shutil.rmtree(temp_dir)
    with pytest.raises(UserError, match="was removed"):
        await engine.start()


@in_event_loop
async def test_a_bug_in_the_engine_ends_the_server(switches, monkeypatch):
    engine = await started()
    monkeypatch.setattr("htserve.engine.supervisor.Ranks", None)
    await kill_rank(engine)
    assert "TypeError" in await engine.failed()
    await engine.stop()


@in_event_loop
async def test_new_ranks_get_the_same_weights_or_none(model):
    engine = await serving(model)
    swap(model, WEIGHTS)
    await kill_rank(engine)
    assert await serves(engine)
    swap(model, OTHERS)
    await kill_rank(engine)
    with pytest.raises(Unavailable, match=r"model\.gguf has changed"):
        await serves(engine)
    assert "has changed" in await engine.failed()
    await engine.stop()


@in_event_loop
async def test_a_model_that_is_replaced_while_new_ranks_start_is_not_served(model, switches):
    engine = await serving(model)
    (switches / "slow-start").touch()
    await kill_rank(engine)
    await until(lambda: engine.pids)
    swap(model, OTHERS)
    (switches / "slow-start").unlink()
    assert "has changed" in await engine.failed()
    await engine.stop()


@in_event_loop
async def test_a_sleeping_server_goes_by_its_models_bytes(model):
    engine = await serving(model)
    await engine.sleep()
    os.utime(model, (1, 1))
    assert not await engine.fault() and await serves(engine)

    await engine.sleep()
    for harm in (lambda: model.write_bytes(OTHERS), lambda: swap(model, b"short"), model.unlink):
        harm()
        assert "model.gguf" in await engine.fault()
        with pytest.raises(Unavailable, match=r"model\.gguf"):
            await serves(engine)
    swap(model, WEIGHTS)
    assert not await engine.fault() and await serves(engine)
    await engine.stop()


@in_event_loop
async def test_a_touched_model_that_cannot_be_read_for_a_moment_is_read_again(model):
    engine = await serving(model)
    await engine.sleep()
    os.utime(model, (1, 1))
    with mock.patch("htserve.engine.pinning.read_chunk", side_effect=OSError), pytest.raises(Unavailable):
        await serves(engine)
    assert await serves(engine)
    await engine.stop()


@in_event_loop
async def test_a_rank_that_dies_asleep_is_replaced_only_on_waking(switches):
    engine = await started(hibernate_dir=switches)
    await engine.sleep()
    await kill_rank(engine)
    await engine.sleep()
    assert (engine.state, engine.pids, await engine.fault()) == ("asleep", [], None)

    (switches / "bad-file").touch()
    with pytest.raises(Unavailable, match="The file has changed"):
        await serves(engine)
    assert (engine.state, engine.pids, await engine.fault()) == ("asleep", [], "The file has changed.")
    (switches / "bad-file").unlink()
    assert await serves(engine)

    await engine.sleep()
    await kill_rank(engine)
    await engine.hibernate()
    assert (engine.state, len(engine.pids), await engine.fault()) == ("asleep", 1, None)
    await kill_rank(engine)
    await engine.stop()


@in_event_loop
async def test_parking_that_fails_is_an_error_and_leaves_no_rank(switches):
    engine = await started(hibernate_dir=switches)
    (switches / "disk-full").touch()
    with pytest.raises(UserError, match=r"without parking\. The disk is full"):
        await engine.stop()
    assert not engine.pids


@in_event_loop
async def test_the_log_tells_of_eviction_sleep_waking_and_parking(switches, caplog):
    caplog.set_level(logging.INFO, "htserve")
    engine = Engine(make_plan(n_pages=8), switches)
    await engine.start()
    for name in range(3):
        await read(engine.generate(Submit(0, [name] * 96, 1)))
    for change in engine.sleep, engine.wake, engine.hibernate, engine.stop:
        await change()
    assert [message.partition(" in ")[0] for message in caplog.messages] == [
        "The KV cache is full: evicted pages for 64 tokens of earlier prompts.",
        *("Went to sleep", "Woke", "Parking", "Hibernated", "Parking", "Parked"),
    ]
