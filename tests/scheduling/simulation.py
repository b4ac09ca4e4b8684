"""A device that runs steps as messages.py describes them, on hashes in place of tensors, and checks every read."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from htserve.messages import Admit, CopyPage, CopySlot, Decode, Logprobs, MapPages, SeqOutput, StepResult, Submit
from htserve.planning.plan import Budget, LayerShare, Layout, Plan, RankPlan
from htserve.scheduling.scheduler import Scheduler
from htserve.specs import Block, FeedForward, Models, ModelSpec, Mtp, Sublayer
from htserve.specs.caches import CacheShare
from htserve.specs.pooling import Pooling
from htserve.specs.span import Span

N_VOCAB = 40
EMPTY = 0  # the hash of no tokens


def make_plan(
    *, recurrent=True, n_ranks=1, page_tokens=16, n_pages=1024, max_running=4, n_spare=4, rows=None, **fields
):
    """With `rows`, the model pools them."""
    block = Block(*[Sublayer(FeedForward(), "norm")] * 2)
    target = ModelSpec(
        "simulated", 32, N_VOCAB, 1 << 20, 1e-6, {0: block, 1: block}, pooling=rows and Pooling(rows, (), 1, False)
    )
    layers = (LayerShare("target", 0, Span(), Span(), CacheShare(state_bytes=int(recurrent)), 0),)
    nothing = Layout({}, {}, 0), Budget(*[0] * len(Budget.__struct_fields__))
    ranks = tuple(RankPlan(i, f"cpu-{i}", None, layers, Span(), Span(), 0, 0, *nothing) for i in range(n_ranks))
    defaults = {
        "device": "cuda",
        "pipeline_parallel": False,
        "context_length": n_pages * page_tokens,
        "chunk_tokens": 256,
        "drafter": "ngram",
        "draft_depths": (3,),
    }
    return Plan(
        files=(),
        models=Models(target, Mtp(2, block) if fields.get("drafter") == "mtp" else None),
        ranks=ranks,
        context_parallel=False,
        kv_dtype="f16",
        page_tokens=page_tokens,
        n_pages=n_pages,
        max_running=max_running,
        n_slots=max_running + (n_spare if recurrent else 0),
        buckets=(*(size for size in (1, 2, 4, 8) if size < max_running), max_running),
        **defaults | fields,
    )


def prefix_hashes(tokens, digest=EMPTY):
    """Entry i stands for tokens[: i + 1], as a position's KV does."""
    return [digest := hash((digest, token)) for token in tokens]


def pick(digest, seed, n_vocab):
    """Models differ by their vocabularies."""
    return hash((digest, seed, 1)) % 1009 % n_vocab


def answer(submit, n_vocab=N_VOCAB):
    """What the simulated model says, worked out with no scheduler, pages or drafts."""
    digest, output = prefix_hashes(submit.prompt)[-1], []
    while len(output) < submit.max_tokens and not (output and output[-1] in submit.end_tokens):
        output.append(pick(digest, submit.sampling.seed, n_vocab))
        digest = hash((digest, output[-1]))
    return output


def scores_of(tokens):
    """A token's score stands for it and all before it."""
    return [Logprobs(digest, []) for digest in prefix_hashes(tokens)[1:]]


def vector_of(tokens):
    return str(prefix_hashes(tokens)[-1]).encode()


@dataclass
class DeviceRequest:
    admit: Admit
    tokens: list[int]
    hashes: list[int]
    n_consumed: int
    table: list[int] = field(default_factory=list)
    ended: bool = False


class Device:
    def __init__(self, plan, seed=0, acceptance=0.7):
        self.plan = plan
        self.acceptance = acceptance
        self.pages = [[None] * plan.page_tokens for _ in range(plan.n_pages)]
        self.slots = [None] * plan.n_slots
        self.requests = {}
        self.results = deque()
        self._random = random.Random(seed)

    def seconds(self, work):
        return 0.01

    def launch(self, step):
        for order in step.setup:
            self._set_up(order)
        if isinstance(step.work, Decode):
            req_indices = step.work.req_indices
            assert step.work.n_drafts in self.plan.draft_depths
            outputs = [self._decode(number, step.work.n_drafts) for number in req_indices]
        else:
            chunks = step.work.chunks
            assert len(step.work.earlier) < self.plan.pass_chunks
            scores = []
            for earlier in step.work.earlier:
                assert [chunk.req_index for chunk in chunks] == [earlier.req_index]
                for output in self._prefill([earlier]):
                    assert not output.is_past_prompt
                    scores += output.scores
            slots = [save.slot for chunk in (*step.work.earlier, *chunks) for save in chunk.saves]
            assert len(set(slots)) == len(slots)
            req_indices = [chunk.req_index for chunk in chunks]
            assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.plan.chunk_tokens
            outputs = [replace(output, scores=scores + output.scores) for output in self._prefill(chunks)]
        assert len({self.requests[number].admit.slot for number in req_indices}) == len(req_indices) > 0
        self.results.append(StepResult(outputs, self.seconds(step.work), 0.001))
        assert len(self.results) <= max(2, len(self.plan.ranks) + 1)

    def collect(self):
        return self.results.popleft()

    def _set_up(self, order):
        match order:
            case Admit():
                assert (
                    0 <= order.req_index < self.plan.max_running and order.n_cached < len(order.tokens) <= order.limit
                )
                assert self.plan.recurrent or order.slot == order.req_index
                self.requests[order.req_index] = DeviceRequest(
                    order, list(order.tokens), prefix_hashes(order.tokens), order.n_cached
                )
                if not order.n_cached:
                    self.slots[order.slot] = EMPTY
            case MapPages():
                request = self.requests[order.req_index]
                assert order.first == len(request.table) and min(order.pages) >= 0
                request.table += order.pages
                assert (len(request.table) - 1) * self.plan.page_tokens < max(
                    request.admit.limit - 1, len(request.admit.tokens)
                )
            case CopyPage():
                self.pages[order.target] = list(self.pages[order.source])
            case CopySlot():
                assert self.plan.recurrent
                self.slots[order.target] = self.slots[order.source]

    def _prefill(self, chunks):
        for chunk in chunks:  # a pass's chunks run side by side, so none may need what another writes
            request = self.requests[chunk.req_index]
            assert request.n_consumed == chunk.start < chunk.stop <= len(request.admit.tokens)
            assert chunk.samples == (chunk.stop == len(request.admit.tokens) < request.admit.limit)
            self._read(request)
        for chunk in chunks:
            self._consume(self.requests[chunk.req_index], chunk.stop)
            for save in chunk.saves:
                assert self.plan.recurrent and chunk.start < save.length <= chunk.stop
                self.slots[save.slot] = self.requests[chunk.req_index].hashes[save.length - 1]
        return [output for chunk in chunks if (output := self._chunk_output(chunk))]

    def _chunk_output(self, chunk):
        request = self.requests[chunk.req_index]
        is_last = chunk.stop == len(request.admit.tokens)
        if not (is_last or chunk.scores):
            return None
        output = self._output(chunk.req_index, [self._sample(request)] if chunk.samples else [])
        scores = scores_of(request.admit.tokens)[chunk.start : chunk.stop] if chunk.scores else []
        assert chunk.pools == (is_last and bool(self.plan.target.pooling))
        assert not self.plan.target.reads_whole or (chunk.start == 0 and is_last)
        vector = vector_of(request.admit.tokens) if chunk.pools else b""
        return replace(output, scores=scores, vector=vector, is_past_prompt=is_last)

    def _decode(self, number, n_drafts):
        request, tokens = self.requests[number], []
        if request.ended:
            return SeqOutput(number, [])
        assert request.n_consumed == len(request.tokens) - 1 >= len(request.admit.tokens)
        self._read(request)
        for position in range(request.n_consumed, min(request.n_consumed + n_drafts + 1, request.admit.limit - 1)):
            self._write(request, position, "a rejected draft")
        while not tokens or (not request.ended and len(tokens) <= n_drafts and self._random.random() < self.acceptance):
            self._consume(request, len(request.tokens))
            tokens.append(self._sample(request))
        return self._output(number, tokens, n_drafts)

    def _output(self, number, tokens, n_drafted=0):
        admit = self.requests[number].admit
        if admit.constraint and len(self.requests[number].tokens) > admit.n_prompt + 3:
            self.slots[admit.slot] = None
            return SeqOutput(number, [], error=admit.constraint.grammar)
        logprobs = None if admit.sampling.top_logprobs is None else [Logprobs(-token, []) for token in tokens]
        return SeqOutput(number, tokens, n_drafted, logprobs)

    def _read(self, request):
        held = [cell for page in request.table for cell in self.pages[page]]
        assert held[: request.n_consumed] == request.hashes[: request.n_consumed], "it reads the KV of other tokens"
        if self.plan.recurrent and not request.admit.constraint:
            assert self.slots[request.admit.slot] == (
                request.hashes[request.n_consumed - 1] if request.n_consumed else EMPTY
            )

    def _write(self, request, position, value):
        index, offset = divmod(position, self.plan.page_tokens)
        self.pages[request.table[index]][offset] = value

    def _consume(self, request, stop):
        for position in range(request.n_consumed, stop):
            self._write(request, position, request.hashes[position])
        request.n_consumed = stop
        self.slots[request.admit.slot] = request.hashes[stop - 1]

    def _sample(self, request):
        token = pick(request.hashes[-1], request.admit.sampling.seed, self.plan.target.n_vocab)
        request.tokens.append(token)
        request.hashes.append(hash((request.hashes[-1], token)))
        request.ended = token in request.admit.end_tokens or len(request.tokens) == request.admit.limit
        return token


class Rig:
    """A scheduler and its device, stepped as rank 0's loop steps them."""

    def __init__(self, plan, device=None):
        self.plan = plan
        self.scheduler = Scheduler(plan)
        self.device = device or Device(plan)
        self.submits = []
        self.outputs = defaultdict(list)
        self.steps = []

    def submit(self, prompt, max_tokens=4, **fields):
        self.submits.append(Submit(len(self.submits), prompt, max_tokens, **fields))
        self.scheduler.submit(self.submits[-1])
        return self.submits[-1].id

    def turn(self):
        if step := self.scheduler.next_step():
            self.steps.append(step)
            self.device.launch(step)
        elif not self.scheduler.is_idle:
            self.collect()

    def collect(self):
        for output in self.scheduler.complete(self.device.collect()):
            self.outputs[output.id].append(output)

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.is_idle:
                return self.audit()
            self.turn()
        raise AssertionError("the scheduler makes no progress")

    def run(self, prompt, max_tokens=4, **fields):
        """Serves one request alone, and returns how many tokens of it were cached."""
        id = self.submit(prompt, max_tokens, **fields)
        self.drain()
        assert self.tokens(id) == answer(self.submits[id])
        return self.outputs[id][0].n_cached

    def tokens(self, id):
        return [token for output in self.outputs[id] for token in output.tokens]

    def audit(self):
        """Every page and slot has one owner, and the device really holds all that the tree offers."""
        cache, running = self.scheduler.admission.cache, self.scheduler.admission.running.values()
        users = Counter(node for active in running for node in active.lease.nodes)
        nodes, states, todo = [], [], [(cache.root, EMPTY)]
        while todo:
            parent, digest = todo.pop()
            states += parent.states
            for state in parent.states:
                assert self.device.slots[state.slot] == prefix_hashes(state.tail, digest)[-1]
                assert any(child.tokens[: len(state.tail)] == state.tail for child in parent.children)
            for node in parent.children:
                hashes = prefix_hashes(node.tokens, digest)
                assert node.start == len(parent.path()) * self.plan.page_tokens == parent.stop
                assert self.device.pages[node.page][: len(hashes)] == hashes
                assert node.n_users == users[node] and (node in cache.idle) == (not users[node])
                nodes.append(node)
                todo.append((node, hashes[-1]))
        private = [page for active in running for page in active.lease.pages[len(active.lease.nodes) :]]
        assert sorted([node.page for node in nodes] + private + cache.free_pages) == list(range(self.plan.n_pages))
        assert set(cache.idle) <= set(nodes) and set(states) == set(cache.states)
        slots = [holder.slot for holder in (*states, *running)] + cache.free_slots
        if self.plan.recurrent:
            assert sorted(slots) == list(range(self.plan.n_slots))
