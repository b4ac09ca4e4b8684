"""The collectives that layers call."""

from htserve.distributed.communicator import Communicator
from htserve.distributed.grid import Grid
from htserve.distributed.rendezvous import connect

__all__ = ["Communicator", "Grid", "connect"]
