"""Turns a model's header, the cards and the options into one frozen `Plan`."""

from htserve.planning.options import Options

__all__ = ["Options"]
