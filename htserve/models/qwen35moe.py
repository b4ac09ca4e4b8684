"""Qwen3.5 and 3.6 MoE: the mixers of Qwen3.5, and routed experts beside a gated shared one."""

from htserve.layers.attention import Attention
from htserve.layers.experts import dense_or_experts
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
        ffn=dense_or_experts(shard, share),
    )
