"""The prefix tree as a snapshot stores it. The order of the fields is part of the format on disk."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace


def prefix_hashes(tokens: Sequence[int], page_tokens: int) -> Iterator[int]:
    """One for each whole page, of all tokens up to its end. Python hashes integers alike in every process."""
    prefix = 0
    for stop in range(page_tokens, len(tokens) + 1, page_tokens):
        yield (prefix := hash((prefix, *tokens[stop - page_tokens : stop])))


class PageImage(Struct, frozen=True, array_like=True):
    parent: int | None  # the index in `nodes` of the page before it, which is listed earlier
    page: int
    tokens: tuple[int, ...]


class StateImage(Struct, frozen=True, array_like=True):
    parent: int | None  # the index in `nodes` of the page before `tail`
    slot: int
    tail: tuple[int, ...]  # its tokens in the page where it ends
    reuse: int


class CacheImage(Struct, frozen=True):
    """`nodes` and `states` start with what is most worth keeping."""

    nodes: list[PageImage] = []
    states: list[StateImage] = []
    others: "list[CacheImage] | UnsetType" = UNSET  # under data-parallel attention, the trees of the ranks after 0

    @staticmethod
    def joined(trees: "Sequence[CacheImage]") -> "CacheImage":
        return replace(trees[0], others=list(trees[1:]) or UNSET)

    @property
    def trees(self) -> "list[CacheImage]":
        return [self] if self.others is UNSET else [replace(self, others=UNSET), *self.others]

    def of(self, rank: int) -> "CacheImage":
        """The tree of what this rank's pools hold."""
        return self if self.others is UNSET else self.trees[rank]

    def with_each(self, change: "Callable[[CacheImage], CacheImage]") -> "CacheImage":
        return self.joined([change(tree) for tree in self.trees])

    @property
    def n_tokens(self) -> int:
        return sum(len(node.tokens) for tree in self.trees for node in tree.nodes)

    @property
    def pages(self) -> list[int]:
        return [node.page for node in self.nodes]

    @property
    def slots(self) -> list[int]:
        return [state.slot for state in self.states]

    def length_of(self, state: StateImage, page_tokens: int) -> int:
        length, parent = len(state.tail), state.parent
        while parent is not None:
            length, parent = length + page_tokens, self.nodes[parent].parent
        return length

    def prefix_hashes(self) -> list[int]:
        """Of each node, as the function of that name gives them for a prompt."""
        hashes: list[int] = []
        for node in self.nodes:
            hashes.append(hash((0 if node.parent is None else hashes[node.parent], *node.tokens)))
        return hashes + [prefix for other in self.trees[1:] for prefix in other.prefix_hashes()]

    def fitted(self, n_pages: int, n_slots: int) -> "CacheImage":
        """As much as pools of these sizes hold, renumbered: what was in `pages[i]` belongs in page i; slots alike."""
        return CacheImage(
            [replace(node, page=page) for page, node in enumerate(self.nodes[:n_pages])],
            [replace(state, slot=slot) for slot, state in enumerate(self.states[:n_slots])],
        )
