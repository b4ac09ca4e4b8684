"""What a shared desktop and a doubtful link do to the engine: with simulated ranks, and with real ones on a card."""

import asyncio
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace

from htserve.checkpoint import open_checkpoint
from htserve.engine import Engine, Unavailable, processes, ranks
from htserve.errors import UserError
from htserve.messages import Sampling, Submit
from htserve.planning import Options, find_cards, make_plan, parse_cards
from htserve.planning.figures import GIB
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.engine.test_engine import SHORT, in_event_loop, is_alive, read, started, switches
from tests.scheduling import simulation
from tests.scheduling.simulation import answer
from tests.serving import placed, serving

__all__ = ["switches"]

FEW_TOKENS = 128 * 16  # what simulated ranks wake with while memory is short
DEFAULTS = {"NCCL_P2P_LEVEL=NVL", "NCCL_CUMEM_HOST_ENABLE=0", "TORCH_DIST_USE_NCCL2=0"}
SOCKETS = {"NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"}

pytestmark = pytest.mark.usefixtures("no_nccl_settings")


@pytest.fixture
def no_nccl_settings(monkeypatch):
    for setting in DEFAULTS | SOCKETS:
        monkeypatch.delenv(setting.partition("=")[0], raising=False)


def environment(pid):
    return set(Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0"))


@in_event_loop
async def test_a_smaller_cache_serves_what_fits_and_grows_back_for_what_does_not(switches):
    engine = await started()
    await engine.sleep()
    (switches / "memory-short").touch()
    crowd = [Submit(0, [name] * 700, 200) for name in range(4)]
    assert await asyncio.gather(*(read(engine.generate(submit)) for submit in crowd)) == list(map(answer, crowd))
    assert engine.n_pages * engine.plan.page_tokens == FEW_TOKENS and not engine.load.used_pages

    generous = Submit(0, [1] * 1000, 9000)
    assert await read(engine.generate(generous)) == answer(replace(generous, max_tokens=FEW_TOKENS - 1000))
    long = Submit(0, [2] * 3000, 20)
    refused, served = engine.generate(long), engine.generate(SHORT)
    with pytest.raises(Unavailable, match="leaves 2,048 tokens"):
        await read(refused)
    assert await read(served) == answer(SHORT)

    (switches / "memory-short").unlink()
    assert await read(engine.generate(long)) == answer(long)
    assert engine.n_pages == engine.plan.n_pages
    await engine.stop()


def on_two_cards():
    plan, cards = simulation.make_plan(n_ranks=2), parse_cards("RTX 3090,RTX 3090")
    return Engine(replace(plan, ranks=tuple(replace(rank, card=cards[rank.index]) for rank in plan.ranks)))


@in_event_loop
async def test_nccl_gets_safe_defaults_unless_the_user_has_others(switches, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")
    (switches / "link-passes").touch()
    await (engine := on_two_cards()).start()
    settings = environment(engine.pids[1])
    assert settings >= DEFAULTS - {"NCCL_P2P_LEVEL=NVL"} | {"NCCL_P2P_LEVEL=SYS"} and not settings & SOCKETS
    await engine.stop()


@pytest.mark.parametrize(
    ("fault", "shm_mib", "complaint"),
    [("link-hangs", 1024, "did not arrive in 1 s. NCCL_DEBUG"), ("link-fails", 60, "73 MiB in /dev/shm, which has 60")],
)
@in_event_loop
async def test_a_failed_link_test_falls_back_to_sockets(switches, monkeypatch, caplog, fault, shm_mib, complaint):
    monkeypatch.setattr(ranks, "LINK_TEST_SECONDS", 1 if fault == "link-hangs" else 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=shm_mib << 20))
    (switches / fault).touch()
    (engine := on_two_cards()).spawn()
    first = engine.pids
    await engine.start()
    assert await read(engine.generate(SHORT)) == answer(SHORT)
    assert environment(engine.pids[0]) >= SOCKETS and not any(map(is_alive, first))
    assert caplog.text.count("falls back to sockets") == 1 and complaint in caplog.text
    await engine.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "complaint", "n_fallbacks"),
    [(["link-hangs", "sockets-hang"], "did not arrive", 1), (["link-passes", "bad-file"], "has changed", 0)],
)
@in_event_loop
async def test_sockets_are_tried_once_and_only_for_the_link(
    switches, monkeypatch, caplog, names, complaint, n_fallbacks
):
    for deadline in ("LINK_TEST_SECONDS", "SOCKET_TEST_SECONDS") * n_fallbacks:
        monkeypatch.setattr(ranks, deadline, 0.5)
    for name in names:
        (switches / name).touch()
    with pytest.raises(UserError, match=complaint):
        await (engine := on_two_cards()).start()
    assert caplog.text.count("falls back to sockets") == n_fallbacks
    await engine.stop()


@pytest.mark.gpu
@in_event_loop
async def test_nccl_works_with_its_defaults_and_after_the_fallback(tmp_path, monkeypatch, caplog):
    """Ranks that share a card use sockets either way, so this shows the settings and the restart, not a transport."""
    options = Options(rank_gpu_id=("0", "0"), rank_tp_ratio=(2, 1), context_length=2048, max_running_requests=1)
    options = replace(options, speculative_algorithm="none")
    plan = make_plan(open_checkpoint(build_quick(tmp_path / "model.gguf")), find_cards(), options)
    request = Submit(0, prompt_of(900), 8, Sampling(temperature=0))  # its sums are too large for the exchange

    async def serve():
        engine = Engine(plan)
        try:
            await engine.start()
            return await read(engine.generate(request)), environment(engine.pids[1])
        finally:
            await engine.stop()

    expected, settings = await serve()
    assert len(expected) == 8 and settings >= DEFAULTS and not settings & SOCKETS
    monkeypatch.setattr(processes, "RANK_COMMAND", (sys.executable, "-m", "tests.engine.hanging_rank"))
    monkeypatch.setattr(ranks, "LINK_TEST_SECONDS", 2)
    tokens, settings = await serve()
    assert tokens == expected and settings >= SOCKETS
    assert caplog.text.count("falls back to sockets") == 1


@pytest.mark.gpu
@pytest.mark.whole_card
@pytest.mark.parametrize("ratio", ["1", "2,1"])
def test_a_wake_with_2_gib_taken_meanwhile_serves(tmp_path, ratio):
    import torch

    path, n_tokens = build_quick(tmp_path / "model.gguf", mtp=False), 4 * GIB // 512  # a token's KV has 512 bytes
    flags = "--rank-tp-ratio", ratio, "--max-total-tokens", n_tokens, "--max-running-requests", 1
    with serving(path, *placed(*flags), "--speculative-algorithm", "none") as server:
        client = httpx.Client(base_url=server.url, timeout=300, trust_env=False)

        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
            completion = client.post("/v1/completions", json=body).raise_for_status().json()
            n_cached = completion["usage"]["prompt_tokens_details"]["cached_tokens"]
            return completion["choices"][0]["token_ids"], n_cached

        def pool_tokens():
            return client.get("/status").json()["kv"]["total_tokens"]

        prompt = prompt_of(300)
        reply, _ = complete(prompt)
        next_turn = [*prompt, *reply, 500, 501]
        spare_awake, _ = torch.cuda.mem_get_info()
        client.post("/sleep").raise_for_status()
        taken = torch.empty(spare_awake + 2 * GIB, dtype=torch.uint8, device="cuda")
        try:
            _, n_cached = complete(next_turn)
            assert n_cached >= len(prompt) and complete(prompt)[0] == reply
            assert n_tokens // 4 < pool_tokens() < n_tokens * 0.6
            server.wait_for("the KV cache holds")
            client.post("/sleep").raise_for_status()
        finally:
            del taken
            torch.cuda.empty_cache()
        assert complete(prompt)[0] == reply and pool_tokens() == n_tokens
