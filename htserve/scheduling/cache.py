"""Who holds each page and slot: a running request, the prefix tree, or nobody.

The ranks run steps in order, so a page or slot may change hands while an earlier step that uses it is still queued.
"""

from collections import OrderedDict
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter

from htserve.scheduling.image import CacheImage, PageImage, StateImage
from htserve.scheduling.tree import Match, Node, State, Tokens, find


class ReusePriority(IntEnum):
    """How likely a saved state is to be wanted again."""

    CHECKPOINT = 1
    REPLY = 2  # many templates rewrite a reply in the next prompt
    TURN = 3
    SHARED = 6  # a system prompt, or whatever was hit twice


@dataclass(slots=True)
class Lease:
    """A running request's page table. Its first pages are in the tree, where others may read them."""

    pages: list[int]
    nodes: list[Node]


class PrefixCache:
    """Pages are evicted least recently used first.

    States are too scarce for that, so they follow GreedyDual: a use sets a state's priority to a rising floor plus its
    worth, the lowest goes first, and its priority becomes the floor.
    """

    def __init__(self, page_tokens: int, n_pages: int, n_slots: int) -> None:
        self.page_tokens, self.n_pages = page_tokens, n_pages
        self.root = Node(None, page=-1, start=0)
        self.free_pages = list(reversed(range(n_pages)))
        self.free_slots = list(reversed(range(n_slots)))
        self.idle: OrderedDict[Node, None] = OrderedDict()  # without users; oldest first, children before parents
        self.states: list[State] = []
        self.n_evicted_pages = 0
        self._floor = 0

    @property
    def n_available(self) -> int:
        return len(self.free_pages) + len(self.idle)

    def n_pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.page_tokens)

    def match(self, tokens: list[int]) -> Match:
        """Leaves out the last token, whose pass gives the first logits."""
        return find(self.root, tokens, len(tokens) - 1, self.page_tokens)

    # Pages

    def lease(self, nodes: list[Node]) -> Lease:
        """Starts a page table with these full pages."""
        for node in nodes:
            node.n_users += 1
            self.idle.pop(node, None)
        return Lease([node.page for node in nodes], list(nodes))

    def extend(self, lease: Lease, n_pages: int) -> None:
        while len(lease.pages) < n_pages:
            if not self.free_pages:
                self._cut(next(iter(self.idle)), 0)
                self.n_evicted_pages += 1
            lease.pages.append(self.free_pages.pop())

    def publish(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Offers the first `length` tokens to others. The steps that write them must have been described already."""
        for index in range(max(len(lease.nodes) - 1, 0), self.n_pages_for(length)):
            start = index * self.page_tokens
            piece = tuple(tokens[start : min(start + self.page_tokens, length)])
            parent = lease.nodes[index - 1] if index else self.root
            if index == len(lease.nodes):
                lease.nodes.append(Node(parent, lease.pages[index], start, piece, n_users=1))
                parent.add(lease.nodes[index])
            elif len(piece) > len(lease.nodes[index].tokens):
                parent.remove(lease.nodes[index])
                lease.nodes[index].tokens = piece
                parent.add(lease.nodes[index])

    def release(self, lease: Lease) -> None:
        self.free_pages += lease.pages[len(lease.nodes) :]
        for node in reversed(lease.nodes):
            node.n_users -= 1
            if not node.n_users:
                self.idle[node] = None

    def trim(self, leaf: Node, length: int) -> None:
        """Forgets the tokens beyond `length` on the way to `leaf`, unless someone has built on them."""
        for node in reversed(leaf.path()):
            if node.stop <= length:
                return
            if node in self.idle and not node.children:
                self._cut(node, max(length - node.start, 0))

    def _cut(self, node: Node, n_kept: int) -> None:
        parent = node.parent
        assert parent and not node.children and not node.n_users
        parent.remove(node)
        if n_kept:
            node.tokens = node.tokens[:n_kept]
            parent.add(node)
        else:
            del self.idle[node]
            self.free_pages.append(node.page)
        for state in [state for state in parent.states if not parent.covers(state.tail)]:
            self._drop(state)

    # Slots

    def take_slot(self, length: int = 0, reuse: ReusePriority | None = None) -> int | None:
        """A slot for a request or for a state. A mere checkpoint does not push out something better."""
        if not self.free_slots and self.states:
            victim = min(self.states, key=attrgetter("priority"))
            if reuse is ReusePriority.CHECKPOINT and victim.priority > self._priority(length, reuse):
                return None
            self._floor = max(self._floor, victim.priority)
            self._drop(victim)
        return self.free_slots.pop() if self.free_slots else None

    def keep_state(self, lease: Lease, length: int, slot: int, reuse: ReusePriority) -> None:
        """Takes over a slot that holds the lease's first `length` tokens, which are published."""
        node = lease.nodes[(length - 1) // self.page_tokens]
        assert node.parent
        self._keep(node.parent, node.tokens[: length - node.start], slot, reuse)

    def record_hit(self, match: Match) -> None:
        """A conversation also keeps its system prompt's state alive, though it starts from a later one."""
        hit = match.states[-1]
        hit.n_hits += 1
        hit.reuse = max(hit.reuse, ReusePriority.SHARED if hit.n_hits > 1 else ReusePriority.TURN)
        for state in match.states:
            if state is hit or state.reuse == ReusePriority.SHARED:
                state.priority = self._priority(state.length, state.reuse)

    def supersede(self, state: State) -> None:
        """Its conversation has saved a later state."""
        if state.reuse != ReusePriority.SHARED:
            state.priority = self._priority(state.length, ReusePriority.CHECKPOINT)

    def _priority(self, length: int, reuse: int) -> int:
        return self._floor + reuse * length.bit_length()

    def _keep(self, parent: Node, tail: Tokens, slot: int, reuse: int) -> None:
        for twin in [state for state in parent.states if state.tail == tail]:
            reuse = max(reuse, twin.reuse)
            self._drop(twin)
        state = State(parent, tail, slot, reuse, self._priority(parent.stop + len(tail), reuse))
        parent.states.append(state)
        self.states.append(state)

    def _drop(self, state: State) -> None:
        state.parent.states.remove(state)
        self.states.remove(state)
        self.free_slots.append(state.slot)

    # Snapshots

    def to_image(self) -> CacheImage:
        """No request may be running."""
        index: dict[Node | None, int | None] = {self.root: None}
        nodes = []
        for at, node in enumerate(reversed(self.idle)):
            index[node] = at
            nodes.append(PageImage(index[node.parent], node.page, node.tokens))
        states = sorted(self.states, key=attrgetter("priority"), reverse=True)
        return CacheImage(nodes, [StateImage(index[s.parent], s.slot, s.tail, int(s.reuse)) for s in states])

    def load(self, image: CacheImage) -> None:
        """Fills an empty cache. What lies outside its pools is left out, with all that builds on it."""
        pages, slots = set(self.free_pages), set(self.free_slots)
        nodes: dict[int | None, Node] = {None: self.root}
        for at, saved in enumerate(image.nodes):
            if (parent := nodes.get(saved.parent)) and saved.page in pages:
                pages.remove(saved.page)
                node = nodes[at] = Node(parent, saved.page, parent.stop, saved.tokens)
                parent.add(node)
                self.idle[node] = None
                self.idle.move_to_end(node, last=False)
        self.free_pages = sorted(pages, reverse=True)
        for state in reversed(image.states):
            if (parent := nodes.get(state.parent)) and parent.covers(state.tail) and state.slot in slots:
                self.free_slots.remove(state.slot)
                self._keep(parent, state.tail, state.slot, state.reuse)
