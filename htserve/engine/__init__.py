"""The front's handle on the ranks: start, watch, stop, submit, cancel."""

from htserve.engine.engine import MAX_WAITING, Engine, State
from htserve.engine.generation import Generation, QueueFull, Unavailable

__all__ = ["MAX_WAITING", "Engine", "Generation", "QueueFull", "State", "Unavailable"]
