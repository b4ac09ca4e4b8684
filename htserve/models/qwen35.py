"""Qwen3.5 and 3.6: most blocks mix by Gated DeltaNet, and the rest by gated attention."""

from htserve.layers.attention import Attention
from htserve.layers.context import RankContext
from htserve.layers.ffn import FeedForward
from htserve.layers.gdn import GatedDeltaNet
from htserve.layers.norm import Norm
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(ctx: RankContext, share: LayerShare) -> Block:
    recurrent = share.index in ctx.config.recurrent_layers
    return Block(
        share.index,
        attn_norm=Norm(ctx, f"blk.{share.index}.attn_norm"),
        mixer=GatedDeltaNet(ctx, share) if recurrent else Attention(ctx, share),
        ffn_norm=Norm(ctx, f"blk.{share.index}.post_attention_norm"),
        ffn=FeedForward(ctx, share.index),
    )
