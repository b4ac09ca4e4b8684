"""Several models behind one registry, with real rank processes around simulated devices."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest
from msgspec.structs import replace

from htserve.engine import MAX_WAITING, Engine, QueueFull, Unavailable, replica, switching
from htserve.engine.registry import Registry
from htserve.messages import Sampling, Submit
from htserve.planning.room import RAM
from tests.engine.test_engine import ENDLESS, SHORT, in_event_loop, is_alive, switches, until
from tests.scheduling.simulation import N_VOCAB, answer, make_plan

__all__ = ["switches"]


def plan_of(name):
    """It takes 10 of RAM while it runs, and 1 asleep. Each has its own vocabulary, and so its own answers."""
    plan = make_plan(device="cpu", recurrent=False)
    target = replace(plan.target, architecture=name, n_vocab=N_VOCAB + ord(name) - ord("a"))
    rank = replace(plan.ranks[0], budget=replace(plan.ranks[0].budget, weights=9, reserve=1))
    return replace(plan, models=replace(plan.models, target=target), ranks=(rank,))


class Models:
    def __init__(self, names, ram, folder):
        self.registry = Registry({RAM: ram}, max_running=4)
        self.engines = {name: Engine(plan_of(name), folder, name=name) for name in names}

    @property
    def residences(self):
        return {name: engine.residence for name, engine in self.engines.items()}

    def ticket(self, name):
        return self.registry.ticket(name, self.engines[name])

    async def ask(self, name, submit=SHORT):
        """Holds the reply to the named model's, and returns it with how much of the prompt was cached."""
        ticket = self.ticket(name)
        try:
            await ticket.wait()
            outputs = [output async for output in self.engines[name].generate(submit)]
        finally:
            ticket.release()
        tokens = [token for output in outputs for token in output.tokens]
        assert tokens == answer(submit, self.engines[name].plan.target.n_vocab)
        return tokens, outputs[0].n_cached


@asynccontextmanager
async def library(names, ram, folder=None):
    models = Models(names, ram, folder)
    for name, engine in models.engines.items():
        await models.registry.add(name, engine)
    try:
        yield models
    finally:
        pids = [pid for engine in models.engines.values() for pid in engine.pids]
        await models.registry.stop()
        assert not any(map(is_alive, pids))


@in_event_loop
async def test_models_load_on_demand_then_sleep_and_park_and_keep_their_caches(switches):
    async with library("abc", 11, switches) as models:
        assert set(models.residences.values()) == {"parked"}
        assert len({tuple((await models.ask(name))[0]) for name in "ab"}) == 2
        (pid,) = models.engines["a"].pids
        await models.ask("c")
        assert models.residences == {"a": "parked", "b": "asleep", "c": "running"} and not is_alive(pid)
        for name in "ba":
            assert (await models.ask(name))[1] >= 64


@in_event_loop
async def test_a_model_that_cannot_load_harms_no_other_and_is_tried_again(switches):
    async with library("ab", 11) as models:
        (switches / "bad-b").touch()
        _, refusal, _ = await asyncio.gather(*map(models.ask, "aba"), return_exceptions=True)
        assert isinstance(refusal, Unavailable) and str(refusal) == "b did not load. The file has changed."
        assert (await models.ask("a"))[1] >= 64
        (switches / "bad-b").unlink()
        await models.ask("b")


@in_event_loop
async def test_a_model_that_cannot_write_its_snapshot_still_makes_way(switches, caplog):
    async with library("ab", 10, switches) as models:
        await models.ask("a")
        (switches / "disk-full").touch()
        await models.ask("b")
        (switches / "disk-full").unlink()
        assert "[a] Its latest conversations are lost. The disk is full." in caplog.text
        assert models.residences == {"a": "parked", "b": "running"}


@pytest.mark.parametrize(
    ("has_folder", "free_ram", "done"), [(True, 0, "Went to sleep"), (True, -1, "Hibernated"), (False, 0, "Freed its")]
)
@in_event_loop
async def test_a_sleeper_loads_its_weights_while_another_models_ranks_end(
    switches, monkeypatch, caplog, has_folder, free_ram, done
):
    """These plans' caches take no bytes, so only a negative figure stands for too little RAM."""
    monkeypatch.setattr(replica, "available_host_bytes", lambda: free_ram)
    caplog.set_level("INFO", "htserve")
    async with library("b", 12, switches if has_folder else None) as models:
        plan = plan_of("a")  # with a cache that leaves no room for a sleeper
        rank = replace(plan.ranks[0], budget=replace(plan.ranks[0].budget, workspace=2))
        models.engines["a"] = Engine(replace(plan, ranks=(rank,)), name="a")
        await models.registry.add("a", models.engines["a"])
        for name in "ab":
            await models.ask(name)
        assert models.residences == {"a": "asleep", "b": "running"}
        (pid,) = models.engines["b"].pids
        (switches / "slow-preload").touch()
        ticket = models.ticket("a")
        await until(lambda: (switches / "preloading").exists() and not is_alive(pid))
        ticket.release()
        (switches / "slow-preload").unlink()
        assert any(message.startswith(f"[b] {done}") for message in caplog.messages)
        await until(lambda: models.engines["a"].state == "ready")  # or its weights would be in no account
        assert (await models.ask("a"))[1] >= 64
        assert ((await models.ask("b"))[1] >= 64) == has_folder


@in_event_loop
async def test_a_request_finishes_before_its_model_goes_and_those_behind_it_are_bounded(switches):
    async with library("ab", 11) as models:
        await models.ticket("a").wait()
        generation = models.engines["a"].generate(ENDLESS)
        tickets = [models.ticket("b") for _ in range(models.engines["b"].plan.max_running + MAX_WAITING)]
        with pytest.raises(QueueFull):
            models.ticket("b")
        for _ in range(100):
            await anext(generation)
        assert models.residences == {"a": "running", "b": "parked"}
    with pytest.raises(Unavailable, match="shutting down"):
        await tickets[0].wait()


@pytest.mark.slow
@in_event_loop
async def test_five_models_alternate_under_eight_clients_and_kills(switches, monkeypatch):
    monkeypatch.setattr(switching, "MAX_TURN_MS", 50)
    rng, kills, tally = random.Random(21), Counter(), Counter()

    async def converse(models, rng):
        histories = {}
        for _ in range(10):
            name = rng.choice("abcde")
            history = histories.get(name, [])
            prompt = history + rng.choices(range(N_VOCAB), k=40)
            try:
                reply, n_cached = await models.ask(name, Submit(0, prompt, 12, Sampling(seed=rng.randrange(99))))
            except Unavailable:
                assert kills[name], "only a model that was killed may fail"
                continue
            if history and not kills[name]:
                assert n_cached >= len(history) - 1
                tally["returns"] += 1
            histories[name] = prompt + reply
            tally[name] += 1

    async def kill(engine):
        if pids := engine.pids:
            kills[engine.plan.target.architecture] += 1
            with suppress(ProcessLookupError):
                os.kill(pids[0], signal.SIGKILL)
            await until(lambda: engine.pids != pids)

    async with library("abcde", 21, switches) as models:
        clients = asyncio.gather(*(converse(models, random.Random(client)) for client in range(8)))
        while not clients.done():
            held = Counter(engine.state for engine in models.engines.values() if engine.pids)
            assert 10 * (held["ready"] + held["loading"]) + held["asleep"] <= 21
            if tally.total() > 20 * (kills.total() + 1):
                await kill(models.engines[rng.choice("de")])
            await asyncio.sleep(0.005)
        await clients
    assert kills and tally["returns"] >= 15 and all(tally[name] for name in "abcde")
