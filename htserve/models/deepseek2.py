"""DeepSeek V2 and V3: latent attention, and after the first dense blocks, routed and shared experts."""

from htserve.layers.context import RankContext
from htserve.layers.experts import dense_or_experts
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.norm import Norm
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(ctx: RankContext, share: LayerShare) -> Block:
    return Block(
        share.index,
        attn_norm=Norm(ctx, f"blk.{share.index}.attn_norm"),
        mixer=LatentAttention(ctx, share),
        ffn_norm=Norm(ctx, f"blk.{share.index}.ffn_norm"),
        ffn=dense_or_experts(ctx, share),
    )
