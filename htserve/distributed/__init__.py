"""The collectives that layers call."""

from htserve.distributed.communicator import Communicator
from htserve.distributed.rendezvous import connect

__all__ = ["Communicator", "connect"]
