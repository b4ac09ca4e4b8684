"""Qwen3.5 MoE and later: routed experts beside a shared one, which has a gate of its own."""

from msgspec.structs import replace

from htserve.models import qwen35
from htserve.specs import Header, ModelSpec, read_experts


def read(gguf: Header) -> ModelSpec:
    return qwen35.read(gguf, replace(read_experts(gguf), shared="gated"))
