"""The language model of Qwen3-VL MoE, which for text is Qwen3 MoE."""

from htserve.models.qwen3moe import read

__all__ = ["read"]
