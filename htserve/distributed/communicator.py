"""The ranks of one server, as one of them sees the rest."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor


class Communicator:
    """Every rank makes the same calls in the same order, on contiguous tensors, mostly of 4 or 8 bytes an element.

    This class is itself the group of one rank. On a GPU the tensor operations are queued on the current stream, and
    may be captured in a graph.
    """

    rank = 0
    size = 1

    @staticmethod
    def solo() -> "Communicator":
        return Communicator()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums fp32 `x` over the ranks in place, and returns it. Every rank gets the same bits.

        The sum is in rank order, so it does not depend on the batch, except in a GPU's large eager messages.
        """
        return x

    def sum_rows(self, x: Tensor) -> Tensor:
        """As `all_reduce`, for a decode step's [rows, columns]. One host's cards round to 20 bits, in any batch."""
        return self.all_reduce(x)

    def start_sum(self, x: Tensor) -> Callable[[], object]:
        """As `all_reduce`, for fp16 `x`, and perhaps beside the work that follows. Call the result before using `x`."""
        x.copy_(self.all_reduce(x.float()))
        return lambda: None

    def summing_kernel(self, source: Path, name: str) -> Callable[..., None] | None:
        """A kernel that makes the sums of `sum_rows` with row_sums.cuh, if this group can run one.

        It is called with the rows, and its arguments after ROWS_PARAMETERS.
        """
        return None

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, as [size, *x.shape]."""
        return x[None]

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Fills `x` with that of rank `source`, and returns it."""
        return x

    def send(self, x: Tensor, to: int) -> None:
        """Does not wait for the receiver unless it is far behind. `x` may be overwritten at once."""
        raise ValueError("a rank that is alone has nobody to send to")

    def receive(self, x: Tensor, source: int) -> Tensor:
        """Fills `x` with the next tensor that `source` sent here, which has the same size, and returns it."""
        raise ValueError("a rank that is alone has nobody to receive from")

    def flush(self) -> None:
        """Lets go of the memory that earlier sends hold."""

    def check(self) -> None:
        """Raises if a wait on any rank's device missed its deadline. Call it before trusting what a step produced."""

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's `data`. This is the hosts' business: it waits for them all, and leaves the devices alone."""
        return [data]

    def agree(self, ok: bool) -> bool:
        """Whether every rank says so."""
        return all(self.share(bytes(int(ok))))
