"""A split whose ranks are threads of the test, which costs no start-up. Each runs its own copy of the scheduler."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from htserve.checkpoint import open_checkpoint
from htserve.distributed import Communicator
from htserve.distributed.grid import Pipeline
from htserve.runtime.runner import Runner
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from tests.driving import Driver, load_context, plan_for

PATIENCE_SECONDS = 300  # the other ranks may be compiling kernels for the emulator
TURN = threading.Lock()  # of the ranks that share a `gpu`, whose kernels are for one thread at a time


class ThreadCommunicator(Communicator):
    def __init__(self, rank, size, mailboxes, takes_turns=False):
        self.rank, self.size, self._mailboxes, self._takes_turns = rank, size, mailboxes, takes_turns

    def all_reduce(self, x):
        return x.copy_(sum(self.all_gather(x)))

    def all_gather(self, x):
        assert x.is_contiguous()
        for other in range(self.size):
            self._mailboxes["all", self.rank, other].put(x.clone())
        return torch.stack([self._take("all", other) for other in range(self.size)])

    def broadcast(self, x, source):
        return x.copy_(self.all_gather(x)[source])

    def send(self, x, to):
        self._mailboxes["one", self.rank, to].put(x.clone())

    def receive(self, x, source):
        return x.copy_(self._take("one", source))

    def _take(self, kind, source):
        with ExitStack() as waiting:
            if self._takes_turns:
                TURN.release()
                waiting.callback(TURN.acquire)
            return self._mailboxes[kind, source, self.rank].get(timeout=PATIENCE_SECONDS)


class Rank(Driver):
    def __init__(self, path, ctx, tp, pp):
        self.plan, self.ctx = ctx.plan, replace(ctx, tp=tp)
        self.runner = Runner(self.ctx, pp, MaskFactory(open_checkpoint(path)))
        self.scheduler, self._wants_logprobs = Scheduler(self.plan), {}

    def finish(self):
        if not self.ctx.gpu:
            return super().finish()
        with TURN:
            if self.ctx.gpu.device.type == "cuda":
                torch.cuda.synchronize()  # makes the context current in this thread
            return super().finish()


def mailboxes_of(size):
    """All at once, since two threads could each fill the same key of a defaultdict."""
    return {key: queue.SimpleQueue() for key in product(("all", "one"), range(size), range(size))}


def thread_group(size, takes_turns):
    shared = size, mailboxes_of(size), takes_turns
    return [ThreadCommunicator(rank, *shared) for rank in range(size)] if size > 1 else [Communicator.solo()]


def drivers_of(path, contexts):
    group = partial(thread_group, takes_turns=bool(contexts[0].gpu))
    stages, drivers = contexts[0].plan.stages, []
    for stage, firsts in zip(stages, group(len(stages)), strict=True):
        for rank, tp in zip(stage, group(len(stage)), strict=True):
            pp = Pipeline(firsts.rank, firsts.size, None if tp.rank else firsts, tp)
            drivers.append(Rank(path, contexts[rank], tp, pp))
    return drivers


def split_drivers(path, gpu=None, **options):
    """Ranks on the twins or on one `gpu`, split as `options` say."""
    plan = plan_for(path, **options)
    if gpu:
        plan = plan_for(path, gpu, rank_gpu_id=("0",) * len(plan.ranks), **options)
    assert len(plan.ranks) > 1
    return drivers_of(path, [load_context(path, plan, gpu, rank.index) for rank in plan.ranks])


def generate_split(path, prompt, max_tokens, sampling, **options):
    return generate_together(split_drivers(path, **options), prompt, max_tokens, **sampling)


def generate_together(drivers, prompt, max_tokens, **sampling):
    return in_threads([partial(driver.generate, prompt, max_tokens, **sampling) for driver in drivers])[0]


def in_threads(ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        replies = [threads.submit(rank) for rank in ranks]
    errors = [error for reply in replies if (error := reply.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, queue.Empty))  # the cause, not those who waited for it
    return [reply.result() for reply in replies]
