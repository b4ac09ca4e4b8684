"""One file an architecture. Each says what a block is made of; decoder.py is the skeleton that they share."""

from collections.abc import Callable

from htserve.layers.context import RankContext
from htserve.models import deepseek2, llama, qwen3moe, qwen35, qwen35moe
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare

BLOCKS: dict[str, Callable[[RankContext, LayerShare], Block]] = {
    "llama": llama.block,
    "qwen2": llama.block,
    "qwen3": llama.block,
    "qwen3moe": qwen3moe.block,
    "qwen35": qwen35.block,
    "qwen35moe": qwen35moe.block,
    "deepseek2": deepseek2.block,
}


def make_block(ctx: RankContext, share: LayerShare) -> Block:
    return BLOCKS[ctx.config.architecture](ctx, share)
