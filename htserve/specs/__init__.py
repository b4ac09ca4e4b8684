"""Frozen descriptions of what models are made of: each operator's tensors, units to split by, cache and temporaries."""

from htserve.specs.attention import Attention, QueryTemperature, read_attention
from htserve.specs.ffn import FeedForward
from htserve.specs.gdn import GatedDeltaNet, read_gdn
from htserve.specs.header import Header
from htserve.specs.layer_inputs import LayerInput
from htserve.specs.mla import LatentAttention, read_latent_attention
from htserve.specs.model import Block, Branches, ModelSpec, Mtp, Sublayer
from htserve.specs.models import AnyDraft, Models
from htserve.specs.moe import Experts, block_ffn, read_experts
from htserve.specs.rope import Rope, read_local_rope, read_rope

__all__ = [
    "AnyDraft",
    "Attention",
    "Block",
    "Branches",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "Header",
    "LatentAttention",
    "LayerInput",
    "ModelSpec",
    "Models",
    "Mtp",
    "QueryTemperature",
    "Rope",
    "Sublayer",
    "block_ffn",
    "read_attention",
    "read_experts",
    "read_gdn",
    "read_latent_attention",
    "read_local_rope",
    "read_rope",
]
