"""Qwen3 MoE: Qwen3 with routed experts."""

from htserve.models import qwen3
from htserve.specs import Header, ModelSpec, read_experts


def read(gguf: Header) -> ModelSpec:
    return qwen3.read(gguf, read_experts(gguf))
