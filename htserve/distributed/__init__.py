"""The collectives that layers call."""

from htserve.distributed.group import Group
from htserve.distributed.rendezvous import connect

__all__ = ["Group", "connect"]
