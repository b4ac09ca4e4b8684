"""The prefix cache's radix tree: which tokens each page holds, and where recurrent states were saved."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

Tokens = tuple[int, ...]

_by_tokens = attrgetter("tokens")


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Of two sequences of one type. Halving leaves the comparing to C, which matters for whole prompts."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass(eq=False, slots=True)
class Node:
    """One page. Only a full one has children. Requests that computed the same page apart leave twins."""

    parent: "Node | None" = field(repr=False)
    page: int
    start: int  # the position of its first token
    tokens: Tokens = ()
    n_users: int = 0
    children: list["Node"] = field(default_factory=list)  # sorted by their tokens
    states: list["State"] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> list["Node"]:
        """The pages from the first to this one. The root is none of them."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def add(self, child: "Node") -> None:
        insort(self.children, child, key=_by_tokens)

    def remove(self, child: "Node") -> None:
        del self.children[self.children.index(child, bisect_left(self.children, child.tokens, key=_by_tokens))]

    def closest(self, tokens: Tokens) -> tuple["Node", int]:
        """The child that shares the longest prefix with `tokens`, and that length; (self, 0) if none shares any."""
        at = bisect_left(self.children, tokens, key=_by_tokens)
        neighbours = [(child, common_length(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1]]
        return max([(self, 0), *neighbours], key=lambda pair: pair[1])

    def covers(self, tokens: Tokens) -> bool:
        return self.closest(tokens)[1] == len(tokens)

    def holding(self, tokens: Tokens) -> list["Node"]:
        first = bisect_left(self.children, tokens, key=_by_tokens)
        return self.children[first : bisect_right(self.children, tokens, first, key=_by_tokens)]


@dataclass(eq=False, slots=True)
class State:
    """A slot that holds the path to `parent`, then `tail`. It lives as long as any child of `parent` covers `tail`."""

    parent: Node = field(repr=False)
    tail: Tokens
    slot: int
    reuse: int
    priority: int = 0
    n_hits: int = 0

    @property
    def length(self) -> int:
        return self.parent.stop + len(self.tail)


@dataclass(frozen=True, slots=True)
class Match:
    node: Node  # where it ends
    length: int  # how many tokens have their KV in the tree
    states: list[State]  # those on the way, shortest first

    @property
    def forks(self) -> bool:
        """The cached text goes on from here in another way."""
        return self.length < self.node.stop or bool(self.node.children)


def find(root: Node, tokens: list[int], limit: int, page_tokens: int) -> Match:
    """The longest prefix of `tokens[:limit]` in the tree."""
    best, length, states = root, 0, []
    parents = [root]
    for start in range(0, limit, page_tokens):
        piece = tuple(tokens[start : min(start + page_tokens, limit)])
        for parent in parents:
            child, n_shared = parent.closest(piece)
            if n_shared and start + n_shared > length:
                best, length = child, start + n_shared
            states += [state for state in parent.states if piece[: len(state.tail)] == state.tail]
        parents = [child for parent in parents for child in parent.holding(piece)]
        if not parents:
            break
    return Match(best, length, sorted(states, key=attrgetter("length")))
