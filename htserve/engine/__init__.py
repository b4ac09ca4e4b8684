"""The front's handle on the ranks: start, watch, stop, submit, cancel."""

from htserve.engine.engine import Engine
from htserve.engine.generation import Generation, QueueFull, Unavailable
from htserve.engine.requests import MAX_WAITING
from htserve.engine.supervisor import State

__all__ = ["MAX_WAITING", "Engine", "Generation", "QueueFull", "State", "Unavailable"]
