"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 MoE, in files that keep the checkpoint's order of value heads."""

from msgspec.structs import replace

from htserve.models import qwen35
from htserve.specs import Header, ModelSpec, read_experts


def read(gguf: Header) -> ModelSpec:
    return qwen35.read(gguf, replace(read_experts(gguf), shared="gated"), reordered=False)
