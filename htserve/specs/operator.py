"""What the planner asks of a mixer or an FFN."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec import Struct

from htserve.specs.caches import CacheShare
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup

if TYPE_CHECKING:
    from htserve.specs.reader import TensorReader


class Product(NamedTuple):
    """The values that one token puts into a matmul, as fp16, and gets out of it, as fp32."""

    n_inputs: int
    n_outputs: int


class Operator(Struct, frozen=True, tag=True):
    """`units` are a rank's share of the sharded group that `groups` gives for this operator."""

    def groups(self, tensors: "TensorReader") -> Iterator[TensorGroup]:
        """Claims its tensors. Their order is that of the weight buffer, which snapshots hold."""
        raise NotImplementedError

    def cache(self, units: Span, max_window: int) -> CacheShare:
        return CacheShare()

    def for_drafting(self) -> Self:
        """As it must be in a model that drafts a token at a time, and so goes on from its own guesses."""
        return self

    def token_bytes(self, products: Sequence[Product]) -> int:
        """The temporaries of one token of a prefill pass, at their peak."""
        return peak_bytes(products)

    def partial_bytes(self, units: Span) -> int:
        """One token's attention result over one split of the KV."""
        return 0

    def pair_flops(self, units: Span) -> int:
        """The arithmetic for one query and one key that it attends to."""
        return 0

    @property
    def follows(self) -> int | None:
        """An earlier block whose mixer's cache it reads. It must lie on the same ranks, with the same units."""
        return None

    @property
    def n_partials(self) -> int:
        """How many such results a prefill token has alive at once."""
        return 1

    @property
    def active_share(self) -> float:
        """Of its units, for one token."""
        return 1.0


def peak_bytes(products: Sequence[Product], input_bytes: int = 2, output_bytes: int = 4) -> int:
    """Of matmuls that run one after the other."""
    n_inputs = max((product.n_inputs for product in products), default=0)
    n_outputs = max((product.n_outputs for product in products), default=0)
    return input_bytes * n_inputs + output_bytes * n_outputs
