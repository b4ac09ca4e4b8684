"""Llama, and Qwen 2 and 3, which add projection biases and query and key norms."""

from htserve.layers.attention import Attention
from htserve.layers.ffn import FeedForward
from htserve.layers.norm import Norm
from htserve.layers.shard import Shard
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(shard: Shard, share: LayerShare) -> Block:
    return Block(
        share.index,
        attn_norm=Norm(shard, f"blk.{share.index}.attn_norm"),
        mixer=Attention(shard, share),
        ffn_norm=Norm(shard, f"blk.{share.index}.ffn_norm"),
        ffn=FeedForward(shard, share.index),
    )
