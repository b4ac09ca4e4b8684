"""Faults among real CPU ranks, which wait for each other inside their collectives."""

import asyncio
import os
import signal
from unittest import mock

import pytest
from msgspec.structs import replace

from htserve.checkpoint import open_checkpoint
from htserve.engine import Engine, Unavailable, ranks
from htserve.messages import Sampling, Submit
from htserve.planning import Options, make_plan
from tests.builders.synthetic import build_quick
from tests.engine.test_engine import in_event_loop, is_alive, read

REQUEST = Submit(0, list(range(300, 380)), 12, Sampling(seed=1))


@pytest.fixture
def model(tmp_path):
    return build_quick(tmp_path / "model.gguf")


async def started(model, **options):
    engine = Engine(make_plan(open_checkpoint(model), [], Options(device="cpu", context_length=2048, **options)))
    await engine.start()
    return engine


@pytest.mark.slow
@in_event_loop
async def test_ranks_come_back_from_a_kill_and_a_stall_with_the_same_answers(model, monkeypatch, caplog):
    engine = await started(model, rank_tp_ratio=(2, 1))
    expected = await read(engine.generate(REQUEST))
    assert len(expected) == REQUEST.max_tokens
    for blow, reason in (signal.SIGKILL, "Rank 1 was killed"), (signal.SIGSTOP, "Rank 1 stalled"):
        pids, generation = engine.pids, engine.generate(replace(REQUEST, max_tokens=1900))
        await anext(generation)
        os.kill(pids[1], blow)
        monkeypatch.setattr(ranks, "SILENCE_SECONDS", 5)
        with pytest.raises(Unavailable, match=reason):
            await read(generation)
        assert await read(engine.generate(REQUEST)) == expected
        assert not any(map(is_alive, pids))
    assert "Traceback" not in caplog.text, "a lost peer is no bug of the survivor's"
    pids = engine.pids
    await engine.stop()
    assert not any(map(is_alive, pids))


@pytest.mark.slow
@in_event_loop
async def test_a_model_that_has_gone_ends_the_restarts_with_that_reason(model, monkeypatch, caplog):
    monkeypatch.setattr("htserve.engine.supervisor.MAX_RESTARTS", 1)
    engine = await started(model)
    model.unlink()
    os.kill(engine.pids[0], signal.SIGKILL)
    assert "model.gguf" in await engine.failed()
    assert "Traceback" not in caplog.text
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_layer_stages_serve_a_crowd_from_a_small_pool(model):
    engine = await started(model, rank_layer_ratio=(1, 1), max_total_tokens=2048, max_running_requests=4)
    submits = [Submit(0, [300 + name] + [256 + i % 200 for i in range(600)], 100, Sampling(0)) for name in range(4)]
    answers = await asyncio.gather(*(read(engine.generate(submit)) for submit in submits))
    assert engine.load.preempted and not engine.load.used_pages
    assert answers == [await read(engine.generate(submit)) for submit in submits]
    await engine.stop()


@pytest.mark.slow
@in_event_loop
async def test_the_front_takes_the_ranks_hash_and_knows_a_touched_model_by_it(model, tmp_path):
    engine = Engine(
        make_plan(open_checkpoint(model), [], Options(device="cpu", context_length=2048)), tmp_path / "parked"
    )
    with mock.patch("htserve.engine.pinning.read_chunk", side_effect=OSError) as read_chunk:
        await engine.start()
        await engine.sleep()
        assert not await engine.fault() and not read_chunk.called
    os.utime(model, (1, 1))
    assert len(await read(engine.generate(REQUEST))) == REQUEST.max_tokens
    await engine.stop()
