"""Gives waiting requests a seat, a slot and pages, starting from the cache, and takes them back."""

from collections import deque
from itertools import islice

from htserve.messages import Admit, Change, CopyPage, CopySlot, MapPages
from htserve.planning.plan import Plan
from htserve.scheduling.cache import PrefixCache, Weight
from htserve.scheduling.chunks import MIN_GAIN, Border, cut, cut_for_states
from htserve.scheduling.request import Request, Seated
from htserve.scheduling.tree import Match, common_length

Setup = list[Change]


class Seating:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recurrent = bool(plan.config.recurrent_layers)
        self._free_seats = list(reversed(range(plan.n_seats)))
        self._worth_a_look = False  # spares each decode step the matching of prompts that still have to wait
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Seated] = {}  # by id, in the order of admission
        self.clear_cache()

    def clear_cache(self) -> None:
        assert not self.running
        plan = self._plan
        self.cache = PrefixCache(plan.page_tokens, plan.n_pages, plan.n_slots if self._recurrent else 0)

    def enqueue(self, request: Request) -> None:
        self.waiting.append(request)
        self._worth_a_look = True

    def withdraw(self, id: int) -> None:
        self.waiting = deque(request for request in self.waiting if request.submit.id != id)
        self._worth_a_look = True

    def admit(self) -> Setup:
        """Seats requests in their order of arrival. One that waits for a neighbour's prefix keeps a seat free."""
        setup: Setup = []
        if not self._worth_a_look:
            return setup
        self._worth_a_look = False
        for request in list(islice(self.waiting, len(self._free_seats))):
            match = self.cache.match(request.tokens)
            n_cached = (match.states[-1].length if match.states else 0) if self._recurrent else match.length
            shared = [(other, common_length(other.request.tokens, request.tokens)) for other in self.prefilling()]
            if any(self._will_offer(other, min(n, len(request.tokens) - 1), n_cached) for other, n in shared):
                continue
            borders = self._borders(request, match, n_cached, max((n for _, n in shared), default=0))
            if not self._seat(request, match, n_cached, borders, setup):
                break
            self.waiting.remove(request)
        return setup

    def prefilling(self) -> list[Seated]:
        return [seated for seated in self.running.values() if seated.borders]

    def advance(self, seated: Seated) -> list[CopySlot]:
        """Counts its next chunk as launched, and returns the saves that follow the pass."""
        stop, weight = seated.borders.pop(0)
        seated.n_prefilled = stop
        self.cache.publish(seated.lease, seated.request.tokens, stop)
        self._worth_a_look = True
        if weight is Weight.TURN and seated.base:
            self.cache.supersede(seated.base)
        if weight is None or (slot := self.cache.take_slot(stop, weight)) is None:
            return []
        self.cache.keep_state(seated.lease, stop, slot, weight)
        return [CopySlot(seated.slot, slot)]

    def unseat(self, seated: Seated, *, is_sound: bool = True) -> None:
        """Leaves its tokens in the cache, and its slot too if that is known to hold exactly those."""
        length = seated.n_written if is_sound else 0
        self.cache.publish(seated.lease, seated.request.tokens, length)
        if self._recurrent and length >= MIN_GAIN and not seated.n_decodes_ahead:
            self.cache.keep_state(seated.lease, length, seated.slot, Weight.REPLY)
        elif self._recurrent:
            self.cache.free_slots.append(seated.slot)
        self.cache.release(seated.lease)
        self._free_seats.append(seated.seat)
        del self.running[seated.request.submit.id]
        self._worth_a_look = True

    def _will_offer(self, other: Seated, n_shared: int, n_cached: int) -> bool:
        """Whether chunks that `other` has yet to launch will add enough to a hit of `n_cached` tokens."""
        least = max(n_cached + MIN_GAIN, other.n_prefilled + 1)
        if self._recurrent:
            return any(saves and least <= stop <= n_shared for stop, saves in other.borders)
        return least <= n_shared

    def _borders(self, request: Request, match: Match, n_cached: int, n_shared: int) -> list[Border]:
        """`n_shared` is what it has in common with prompts that are not yet in the tree."""
        tokens = request.tokens
        if not self._recurrent:
            return cut(n_cached, len(tokens), self._plan.chunk_tokens)
        points = sorted(set(request.submit.branch_points))
        wanted = dict.fromkeys(points, Weight.TURN)
        if len(points) > 1:
            wanted[points[0]] = Weight.SHARED
        if any(other is not request and other.tokens == tokens for other in islice(self.waiting, self._plan.n_seats)):
            n_shared = len(tokens)
        fork = max(min(n_shared, len(tokens) - 1), match.length if match.forks else 0)
        if request.n_cached is None:  # a paused request finds its own old pages, which is no fork
            wanted.setdefault(fork, Weight.TURN)
        return cut_for_states(n_cached, len(tokens), self._plan.chunk_tokens, wanted)

    def _seat(self, request: Request, match: Match, n_cached: int, borders: list[Border], setup: Setup) -> bool:
        """Appends to `setup`, or returns False if there are too few pages."""
        cache, submit = self.cache, request.submit
        state = match.states[-1] if match.states else None
        path = (state.parent.closest(state.tail)[0] if state else match.node).path()
        n_full, n_partial = divmod(n_cached, cache.page_tokens)
        n_pages = cache.n_pages_for(len(request.tokens))
        n_needed = n_pages - sum(node.n_users > 0 for node in path[:n_full])
        if n_needed + len(self.running) > cache.n_available:  # a page each to grow into, or the next step would pause
            return False

        # Making room may evict the page or state that is copied. Its bytes are still there when the copy runs.
        if state:
            cache.record_hit(match)
        lease = cache.lease(path[:n_full])
        cache.extend(lease, n_pages)
        if n_partial and path[n_full].page != lease.pages[n_full]:
            setup.append(CopyPage(path[n_full].page, lease.pages[n_full]))
        cache.publish(lease, request.tokens, n_cached)
        seat = self._free_seats.pop()
        slot = cache.take_slot() if self._recurrent else seat
        assert slot is not None, "a plan has a slot for every seat"
        if state and state.slot != slot:
            setup.append(CopySlot(state.slot, slot))
        admit = Admit(
            seat=seat,
            slot=slot,
            tokens=list(request.tokens),
            n_prompt=len(submit.prompt),
            n_cached=n_cached,
            limit=request.limit,
            sampling=submit.sampling,
            end_tokens=submit.end_tokens,
            constraint=submit.constraint,
        )
        setup += [admit, MapPages(seat, 0, list(lease.pages))]

        self.running[submit.id] = Seated(request, seat, slot, lease, state, n_cached, borders)
        if request.n_cached is None:
            request.n_cached = n_cached
        return True
