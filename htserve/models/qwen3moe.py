"""Qwen3 MoE: Qwen3's attention, and routed experts."""

from htserve.layers.attention import Attention
from htserve.layers.context import RankContext
from htserve.layers.experts import dense_or_experts
from htserve.layers.norm import Norm
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(ctx: RankContext, share: LayerShare) -> Block:
    return Block(
        share.index,
        attn_norm=Norm(ctx, f"blk.{share.index}.attn_norm"),
        mixer=Attention(ctx, share),
        ffn_norm=Norm(ctx, f"blk.{share.index}.ffn_norm"),
        ffn=dense_or_experts(ctx, share),
    )
