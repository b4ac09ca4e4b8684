"""Llama, and Qwen 2 and 3, which add projection biases and query and key norms."""

from htserve.layers.attention import Attention
from htserve.layers.context import RankContext
from htserve.layers.ffn import FeedForward
from htserve.layers.norm import Norm
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(ctx: RankContext, share: LayerShare) -> Block:
    return Block(
        share.index,
        attn_norm=Norm(ctx, f"blk.{share.index}.attn_norm"),
        mixer=Attention(ctx, share),
        ffn_norm=Norm(ctx, f"blk.{share.index}.ffn_norm"),
        ffn=FeedForward(ctx, share.index),
    )
