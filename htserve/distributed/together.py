"""Work that must succeed on every rank or count as failed on all."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from msgspec import msgpack

from htserve.distributed.communicator import Communicator
from htserve.errors import UserError


def together(comm: Communicator, work: Callable[[], object], kind: Any = NoneType) -> list[Any]:
    """Every rank's result, of type `kind`. If the system or the user is at fault on any rank, all raise `UserError`."""
    outcome: tuple[str | None, object]
    try:
        outcome = None, work()
    except (UserError, OSError) as error:
        outcome = str(error), None
    outcomes = [
        msgpack.decode(data, type=tuple[str | None, kind | None]) for data in comm.share(msgpack.encode(outcome))
    ]
    for failure, _ in outcomes:
        if failure is not None:
            raise UserError(failure)
    return [result for _, result in outcomes]


def by_leader(comm: Communicator, work: Callable[[], object], kind: Any = NoneType) -> Any:
    """Only rank 0 does the work, and every rank gets its result."""
    return by_rank(comm, 0, work, kind)


def by_rank(comm: Communicator, rank: int, work: Callable[[], object], kind: Any = NoneType) -> Any:
    """As above, but ranks may name different ones to work for them, such as the first of their own host."""
    return together(comm, work if comm.rank == rank else lambda: None, kind)[rank]
