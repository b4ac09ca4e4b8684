"""One rank in the test's own process: the real scheduler and runner, on the plain twins or on a `gpu`.

`**ON_CPU` takes the CPU's own kernels instead of the twins.
"""

import gc
from dataclasses import dataclass, field

import msgspec

from htserve.checkpoint import Checkpoint, open_checkpoint
from htserve.distributed import Communicator
from htserve.messages import Sampling, Submit
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.companions import with_companions
from htserve.runtime.runner import Runner
from htserve.runtime.solo import load_solo
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from tests.comparing import assert_finite

SMALL = {"context_length": 512, "max_total_tokens": 2048, "max_running_requests": 4, "speculative_algorithm": "none"}
ON_CPU = {"gguf_kernels": "htserve"}


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    n_cached: int = 0
    finish: str | None = None
    scores: list | None = None

    @property
    def chosen(self):
        """The logprob of each of its tokens."""
        return [step.chosen for step in self.logprobs]


def plan_for(path, gpu=None, changes=None, **options):
    """`changes` overrule fields of the plan that no option reaches."""
    cards = parse_cards("RTX 3090") if gpu else []
    device = {"device": "cuda"} if gpu else {"device": "cpu", "gguf_kernels": "twins"}
    options = Options(**SMALL | device | options)
    plan = make_plan(with_companions(open_checkpoint(path), options), cards, options)
    return msgspec.structs.replace(plan, **changes or {})


def load_context(path, plan, gpu=None, rank=0):
    return load_solo(Checkpoint.from_files(plan.files), plan, gpu, rank)


class Driver:
    def __init__(self, path, gpu=None, changes=None, plan=None, **options):
        self.plan = plan or plan_for(path, gpu, changes, **options)
        self.ctx = load_context(path, self.plan, gpu)
        self.runner = Runner(self.ctx, Communicator.solo(), MaskFactory(open_checkpoint(path)))
        if gpu and gpu.device.type == "cuda":
            self.ctx.weights.calibrate(self.plan.allow_low_precision)
            gpu.finish()
            gc.collect()  # an earlier driver's graphs may not be freed during a capture
            self.runner.capture()
        self.scheduler = Scheduler(self.plan)
        self._wants_logprobs = {}  # by id

    def submit(
        self, prompt, max_tokens, end_tokens=(), constraint=None, branch_points=(), scores=False, images=(), **sampling
    ):
        """Greedy unless it is given a temperature. Logprobs show a NaN, so only `top_logprobs=None` skips them."""
        id = len(self._wants_logprobs) + 1
        self._wants_logprobs[id] = "top_logprobs" in sampling
        sampling = Sampling(**{"temperature": 0.0, "top_logprobs": 0} | sampling)
        fields = list(prompt), max_tokens, sampling, list(end_tokens), constraint, list(branch_points), scores
        self.scheduler.submit(Submit(id, *fields, list(images)))
        return id

    def finish(self):
        """Runs until all that was submitted has ended, and returns the replies by id."""
        replies = {}
        while not self.scheduler.is_idle:
            if step := self.scheduler.next_step():
                self.runner.launch(step)
                continue
            for output in self.scheduler.complete(self.runner.collect()):
                assert output.error is None, output.error
                reply = replies.setdefault(output.id, Reply())
                reply.tokens += output.tokens
                assert_finite([step.chosen for step in output.logprobs or []])
                reply.logprobs += (self._wants_logprobs[output.id] and output.logprobs) or []
                reply.n_cached, reply.finish = output.n_cached, output.finish
                reply.scores = reply.scores or output.scores
        return replies

    def generate(self, prompt, max_tokens, **fields):
        id = self.submit(prompt, max_tokens, **fields)
        return self.finish()[id]
