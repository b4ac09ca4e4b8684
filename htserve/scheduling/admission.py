"""Admission: gives a waiting request its row of the request table, a state slot and pages, and takes them back."""

from collections import deque
from itertools import islice

from htserve.messages import Admit, Change, Chunk, CopyPage, CopySlot, MapPages, SaveState
from htserve.planning.plan import Plan
from htserve.scheduling.cache import PrefixCache, ReusePriority
from htserve.scheduling.chunks import MIN_GAIN, ChunkEnd, cut, cut_for_states
from htserve.scheduling.request import Request, RunningRequest
from htserve.scheduling.tree import Match, common_length

Setup = list[Change]


class Admission:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recurrent, self._reads_whole = plan.recurrent, plan.target.reads_whole
        # A drafter may need the hidden state before a hit's first row. Where no slot keeps that, it is computed again.
        self._n_repeated = int(bool(plan.models.draft and plan.models.draft.follows_hidden and not plan.recurrent))
        self._free_indices = list(reversed(range(plan.max_running)))
        self._changed = False  # since the last try; otherwise every decode step would match the waiting prompts
        self.waiting: deque[Request] = deque()
        self.running: dict[int, RunningRequest] = {}  # by id, in the order of admission
        self.clear_cache(plan.n_pages)

    def clear_cache(self, n_pages: int) -> None:
        assert not self.running
        plan = self._plan
        self.cache = PrefixCache(plan.page_tokens, n_pages, plan.n_slots if self._recurrent else 0)

    def enqueue(self, request: Request) -> None:
        self.waiting.append(request)
        self._changed = True

    def withdraw(self, id: int) -> None:
        self.waiting = deque(request for request in self.waiting if request.submit.id != id)
        self._changed = True

    def admit(self) -> Setup:
        """First come, first served. One that waits for a neighbour to cache their common prefix keeps its place."""
        setup: Setup = []
        if not self._changed:
            return setup
        self._changed = False
        for request in list(islice(self.waiting, len(self._free_indices))):
            match = self.cache.match(request.tokens[: request.n_reusable + 1])
            n_cached, others = self._n_cached(match), [] if self._reads_whole else self.prefilling()
            shared = [(other, common_length(other.request.tokens, request.tokens)) for other in others]
            if any(self._will_offer(other, min(n, request.n_reusable), n_cached) for other, n in shared):
                continue
            chunk_ends = self._chunk_ends(request, match, n_cached, max((n for _, n in shared), default=0))
            if not self._start(request, match, n_cached, chunk_ends, setup):
                break
            self.waiting.remove(request)
        return setup

    def prefilling(self) -> list[RunningRequest]:
        return [active for active in self.running.values() if active.chunk_ends]

    def advance(self, active: RunningRequest) -> Chunk:
        """Its next chunk, which now counts as launched."""
        start, (stop, reuse, checkpoint) = active.n_prefilled, active.chunk_ends.pop(0)
        active.n_prefilled = stop
        if not self._reads_whole:
            self.cache.publish(active.lease, active.request.tokens, stop)
        self._changed = True
        if reuse is ReusePriority.TURN and active.base:
            self.cache.supersede(active.base)
        saves = []
        for length, priority in (checkpoint, ReusePriority.CHECKPOINT), (stop, reuse):
            if length and priority and (slot := self.cache.take_slot(length, priority)) is not None:
                self.cache.keep_state(active.lease, length, slot, priority)
                saves.append(SaveState(length, slot))
        is_last, request = not active.chunk_ends, active.request
        samples, pools = is_last and request.submit.max_tokens > 0, is_last and self._plan.target.pooling is not None
        return Chunk(active.req_index, start, stop, samples, saves, request.scores is not None, pools)

    def release(self, active: RunningRequest, *, is_sound: bool = True) -> None:
        """Leaves its tokens in the cache, and its slot too if that is known to hold exactly those."""
        length = active.n_written if is_sound and not self._reads_whole else 0
        self.cache.publish(active.lease, active.request.tokens, length)
        if self._recurrent and length >= MIN_GAIN and not active.n_decodes_ahead:
            self.cache.keep_state(active.lease, length, active.slot, ReusePriority.REPLY)
        elif self._recurrent:
            self.cache.free_slots.append(active.slot)
        self.cache.release(active.lease)
        self._free_indices.append(active.req_index)
        del self.running[active.request.submit.id]
        self._changed = True

    def _n_cached(self, match: Match) -> int:
        if self._recurrent:
            return match.states[-1].length if match.states else 0
        return max(match.length - self._n_repeated, 0)

    def _will_offer(self, other: RunningRequest, n_shared: int, n_cached: int) -> bool:
        """Whether chunks that `other` has yet to launch will add enough to a hit of `n_cached` tokens."""
        least = max(n_cached + MIN_GAIN, other.n_prefilled + 1)
        if self._recurrent:
            return any(end.saves and least <= end.stop <= n_shared for end in other.chunk_ends)
        return least <= n_shared

    def _chunk_ends(self, request: Request, match: Match, n_cached: int, n_shared: int) -> list[ChunkEnd]:
        """`n_shared` is what it has in common with prompts that are not yet in the tree."""
        tokens = request.tokens
        if self._reads_whole:
            return [ChunkEnd(len(tokens))]
        vision = self._plan.models.vision
        whole = [image.span for image in request.submit.images] if vision and vision.bidirectional else []
        if not self._recurrent:
            return cut(n_cached, len(tokens), self._plan, whole)
        points = sorted(set(request.submit.branch_points))
        wanted = dict.fromkeys(points, ReusePriority.TURN)
        if len(points) > 1:
            wanted[points[0]] = ReusePriority.SHARED
        next_in_line = islice(self.waiting, self._plan.max_running)
        if any(other is not request and other.tokens == tokens for other in next_in_line):
            n_shared = len(tokens)
        fork = max(min(n_shared, len(tokens) - 1), match.length if match.forks else 0)
        if request.n_cached is None:  # a preempted request matches its own old pages, which nobody else shares
            wanted.setdefault(fork, ReusePriority.TURN)
        return cut_for_states(n_cached, len(tokens), self._plan, wanted, whole)

    def _start(self, request: Request, match: Match, n_cached: int, chunk_ends: list[ChunkEnd], setup: Setup) -> bool:
        """Appends to `setup`, or returns False if there are too few pages."""
        cache, submit = self.cache, request.submit
        state = match.states[-1] if match.states else None
        path = (state.parent.closest(state.tail)[0] if state else match.node).path()
        n_full, n_partial = divmod(n_cached, cache.page_tokens)
        n_pages = cache.n_pages_for(len(request.tokens))
        n_needed = n_pages - sum(node.n_users > 0 for node in path[:n_full])
        # Running requests keep a page each to grow into. Otherwise the next decode step would preempt one.
        if n_needed + len(self.running) > cache.n_available:
            return False

        # Making room may evict the page or state that is copied. Its bytes are still there when the copy runs.
        if state:
            cache.record_hit(match)
        lease = cache.lease(path[:n_full])
        cache.extend(lease, n_pages)
        if (n_partial or (n_cached and self._n_repeated)) and path[n_full].page != lease.pages[n_full]:
            setup.append(CopyPage(path[n_full].page, lease.pages[n_full]))
        cache.publish(lease, request.tokens, n_cached)
        req_index = self._free_indices.pop()
        slot = cache.take_slot() if self._recurrent else req_index
        assert slot is not None, "a plan has a slot for every running request"
        if state and state.slot != slot:
            setup.append(CopySlot(state.slot, slot))
        vision, spans = self._plan.models.vision, [image.span for image in submit.images]
        admit = Admit(
            req_index=req_index,
            slot=slot,
            tokens=submit.prompt + request.tokens[len(submit.prompt) :],
            n_prompt=len(submit.prompt),
            n_cached=n_cached,
            limit=request.limit,
            sampling=submit.sampling,
            end_tokens=submit.end_tokens,
            constraint=submit.constraint,
            rope_offset=-sum(span.n_saved_positions for span in spans) if vision and vision.rope_sections else 0,
            images=spans,
        )
        setup += [admit, MapPages(req_index, 0, list(lease.pages))]

        images = [image for image in submit.images if image.span.stop > n_cached]
        self.running[submit.id] = RunningRequest(request, req_index, slot, lease, state, n_cached, chunk_ends, images)
        if request.n_cached is None:
            request.n_cached = n_cached
        return True
