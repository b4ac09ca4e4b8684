"""Data-parallel attention on real layers: ranks as threads against one rank, and as a real server."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from msgspec import structs

from htserve.checkpoint import open_checkpoint
from htserve.distributed import Communicator
from htserve.runtime.runner import Runner
from htserve.scheduling.data_parallel import DataParallelScheduler
from htserve.text.masks import MaskFactory
from tests.builders import models
from tests.builders.drafters import build_drafter
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.driving import ON_CPU, Driver, load_context, plan_for
from tests.models.logprobs import KERNELS, TWINS, complete, completion_error, reply_error
from tests.scheduling.test_data_parallel import ACTIVITIES, activity
from tests.serving import placed, serving
from tests.threads import TURN, ThreadCommunicator, mailboxes_of
from tests.tiers import slow_except

CHUNKED = {"chunk_tokens": 32}  # so that one rank prefills while another decodes, and a third has finished
REQUESTS = [(prompt_of(70), 3), (prompt_of(4) * 3, 12), (prompt_of(9)[::-1], 2), (prompt_of(40)[::-1], 5)]


class Recording(ThreadCommunicator):
    def __init__(self, *place):
        super().__init__(*place, takes_turns=True)
        self.calls = []

    def all_gather(self, x):
        self.calls.append((x.dtype, x.shape))
        return super().all_gather(x)


class Ranks(Driver):
    """Holds every step to the same collective calls on all ranks, and notes what each rank was busy with."""

    def __init__(self, path, ratio, gpu=None, **options):
        options |= {"rank_gpu_id": ("0",) * len(ratio)} if gpu else {}
        self.plan = plan = plan_for(path, gpu, CHUNKED, enable_dp_attention=True, rank_tp_ratio=ratio, **options)
        mailboxes, grammars = mailboxes_of(len(ratio)), MaskFactory(open_checkpoint(path))
        self._links = [Recording(rank, len(ratio), mailboxes) for rank in range(len(ratio))]
        contexts = (replace(load_context(path, plan, gpu, link.rank), ep=link) for link in self._links)
        self._runners = [Runner(ctx, Communicator.solo(), grammars) for ctx in contexts]
        self.runner, self.scheduler, self._wants_logprobs = self, DataParallelScheduler(plan), {}
        self.mixes, self.on_step = set(), lambda: None

    def launch(self, step):
        def launch_own(rank):
            with TURN:
                self._runners[rank].launch(step.of(rank))

        with ThreadPoolExecutor(len(self._runners)) as threads:
            list(threads.map(launch_own, range(len(self._runners))))
        assert all(link.calls == self._links[0].calls != [] for link in self._links)
        self.on_step()
        self.mixes.add(tuple(map(activity, self.scheduler.schedulers)))

    def collect(self):
        first, *others = (runner.collect() for runner in self._runners)
        return structs.replace(first, others=others)


def replies(driver, requests):
    ids = [driver.submit(prompt, max_tokens, top_logprobs=1) for prompt, max_tokens in requests]
    finished = driver.finish()
    return [finished[id] for id in ids]


def assert_alike(split, alone, tolerance):
    for got, expected in zip(split, alone, strict=True):
        assert got.tokens == expected.tokens
        assert max_error(got.chosen, expected.chosen) < tolerance


def drafting(folder, drafter):
    if drafter == "none":
        return {}
    if drafter in ("mtp", "ngram"):
        return {"speculative_algorithm": drafter, "speculative_num_steps": 2}
    path = folder / "draft.gguf"
    if drafter in models.CASES:
        models.build(path=path, **models.CASES[drafter])
    else:
        build_drafter(path, drafter, n_vocab=models.COMMON["vocab_size"])
    return {"speculative_algorithm": "auto", "speculative_draft_model_path": str(path), "speculative_num_steps": 2}


CASES = [
    ("deepseek-v3", "mtp"),
    ("deepseek-v3", "eagle3"),
    ("deepseek-v2-lite", "ngram"),
    ("qwen35moe", "mtp"),
    ("qwen35moe", "dflash"),
    ("qwen3moe", "qwen3"),
    ("mixtral", "none"),
]


@pytest.mark.parametrize(("case", "drafter"), slow_except(CASES, CASES[0]))
def test_ranks_with_their_own_requests_give_one_ranks_logprobs(tmp_path, case, drafter):
    """The second rank gets no expert."""
    model = models.build(path=(path := tmp_path / "model.gguf"), **models.CASES[case])
    ranks = Ranks(path, (100, 1, 50), **drafting(tmp_path, drafter))
    split = replies(ranks, REQUESTS)
    assert_alike(split, replies(Driver(path, changes=CHUNKED), REQUESTS), 2e-3)
    assert reply_error(model, REQUESTS[0][0], split[0]) < TWINS
    assert ranks.scheduler.load.drafted or drafter in ("none", "ngram")


@pytest.mark.slow
def test_ranks_verify_trees_of_their_own(tmp_path):
    """With three guesses among three tokens, a step's first draft or one of its leaves is right."""
    models.build(path=(path := tmp_path / "model.gguf"), **models.CASES["qwen35moe"])
    ranks, runs = Ranks(path, (2, 1), speculative_eagle_topk=3, **drafting(tmp_path, "mtp")), []
    for driver in ranks, Driver(path, changes=CHUNKED):
        for prompt, _ in REQUESTS[:3]:
            driver.submit(prompt, 9, top_logprobs=1, logit_bias=dict.fromkeys([270, 271, 272], 60.0))
        runs.append([reply for _, reply in sorted(driver.finish().items())])
    assert_alike(*runs, 2e-3)
    assert ranks.scheduler.load.accepted >= 3 * 4


@pytest.mark.slow
def test_a_seeded_crowd_takes_the_cpus_kernels_through_every_mix(tmp_path):
    models.build(path=(path := tmp_path / "model.gguf"), **models.CASES["qwen35moe"])
    rng, ranks = random.Random(0), Ranks(path, (2, 1), **ON_CPU, **drafting(tmp_path, "mtp"))
    requests = [(rng.choices(range(500), k=rng.randint(1, 90)), rng.randint(1, 9)) for _ in range(16)]
    coming, finished = iter(requests), {}

    def arrive():
        request = next(coming, None)
        return request and ranks.submit(*request, top_logprobs=1)

    ranks.on_step = lambda: rng.random() < 0.15 and arrive()
    while arrive():
        finished |= ranks.finish()
    assert ranks.mixes >= set(itertools.product(ACTIVITIES, repeat=2)) - {("idle", "idle")}
    alone = replies(Driver(path, changes=CHUNKED, **ON_CPU), requests)
    assert_alike([reply for _, reply in sorted(finished.items())], alone, KERNELS)


@pytest.mark.slow
def test_the_gpus_kernels_take_rows_of_other_ranks(tmp_path, gpu):
    model = models.build(path=(path := tmp_path / "model.gguf"), **models.CASES["deepseek-v3"])
    requests = [(prompt_of(33), 1), (prompt_of(3)[::-1], 3)]
    for (prompt, _), reply in zip(requests, replies(Ranks(path, (2, 1), gpu), requests), strict=True):
        assert reply_error(model, prompt, reply) < KERNELS


@pytest.mark.slow
def test_a_server_captures_nothing_late_and_keeps_each_ranks_conversations(tmp_path):
    model = models.build(path=(path := tmp_path / "model.gguf"), **models.CASES["deepseek-v3-joined"])
    flags = "--enable-dp-attention", "--speculative-algorithm", "mtp", "--speculative-num-steps", 2
    flags = *flags, *placed("--rank-tp-ratio", "2,1"), "--max-total-tokens", 512, "--hibernate-dir", tmp_path / "parked"
    command, prompts = [sys.executable, "-m", "tests.runtime.sealed"], [prompt_of(449), prompt_of(385)[::-1]]

    def n_cached(server):
        """Together the prompts are too long for one rank's pool."""
        with ThreadPoolExecutor() as clients:
            completions = list(clients.map(lambda prompt: complete(server, prompt, temperature=0), prompts))
        assert all(completion_error(model, *pair) < KERNELS for pair in zip(prompts, completions, strict=True))
        return [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in completions]

    with serving(path, *flags, command=command) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        assert n_cached(server) == [0, 0]
        status = http.get("/status").json()
        assert status["kv"]["total_tokens"] == 1024 and status["speculation"]["drafted"]
        http.post("/sleep", timeout=60).raise_for_status()
        assert min(woken := n_cached(server)) >= 383
    with serving(path, *flags, command=command) as server:
        assert n_cached(server) == woken and "restored start" in server.log
