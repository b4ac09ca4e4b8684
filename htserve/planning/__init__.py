"""Turns a model's header, the cards and the options into one frozen `Plan`."""

from htserve.planning.cards import parse_cards
from htserve.planning.nvml import find_cards
from htserve.planning.options import Options
from htserve.planning.planner import make_plan

__all__ = ["Options", "find_cards", "make_plan", "parse_cards"]
