"""A rank in the caller's own process, for checks, scripts and tests."""

from htserve.checkpoint import Checkpoint
from htserve.cuda import Gpu
from htserve.distributed import Communicator
from htserve.layers.context import RankContext
from htserve.layers.quantization.gguf import load_weights
from htserve.planning.plan import Plan
from htserve.runtime.memory import Memory


def load_solo(checkpoint: Checkpoint, plan: Plan, gpu: Gpu | None, rank: int = 0) -> RankContext:
    """With its weights loaded, and no link to other ranks. The context's views keep its memory alive."""
    memory = Memory(plan, plan.ranks[rank], gpu)
    load_weights(checkpoint, plan.ranks[rank].layout, memory.buffer, gpu, lambda fraction: None)
    return memory.context(Communicator.solo())
