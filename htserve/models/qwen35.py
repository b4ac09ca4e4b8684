"""Qwen3.5 and 3.6: most blocks mix by Gated DeltaNet, and the rest by gated attention."""

from htserve.layers.attention import Attention
from htserve.layers.ffn import FeedForward
from htserve.layers.gdn import GatedDeltaNet
from htserve.layers.norm import Norm
from htserve.layers.shard import Shard
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(shard: Shard, share: LayerShare) -> Block:
    recurrent = share.index in shard.config.recurrent_layers
    return Block(
        share.index,
        attn_norm=Norm(shard, f"blk.{share.index}.attn_norm"),
        mixer=GatedDeltaNet(shard, share) if recurrent else Attention(shard, share),
        ffn_norm=Norm(shard, f"blk.{share.index}.post_attention_norm"),
        ffn=FeedForward(shard, share.index),
    )
