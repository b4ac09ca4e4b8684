"""The language model of Qwen3-VL. A text token has one position in all of M-RoPE's sections, which makes it Qwen3."""

from htserve.models.qwen3 import read

__all__ = ["read"]
