"""DeepSeek V2 and V3: latent attention, and after the first dense blocks, routed and shared experts."""

from htserve.layers.experts import dense_or_experts
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.norm import Norm
from htserve.layers.shard import Shard
from htserve.models.decoder import Block
from htserve.planning.plan import LayerShare


def block(shard: Shard, share: LayerShare) -> Block:
    return Block(
        share.index,
        attn_norm=Norm(shard, f"blk.{share.index}.attn_norm"),
        mixer=LatentAttention(shard, share),
        ffn_norm=Norm(shard, f"blk.{share.index}.ffn_norm"),
        ffn=dense_or_experts(shard, share),
    )
