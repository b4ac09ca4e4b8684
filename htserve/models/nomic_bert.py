"""Nomic's BERT, which has RoPE in place of learned positions, and a gated FFN."""

from htserve.models import bert
from htserve.specs import FeedForward, Header, ModelSpec, read_rope


def read(gguf: Header) -> ModelSpec:
    return bert.read_with(gguf, FeedForward(), read_rope(gguf, gguf.n_embd // gguf.count("attention.head_count")))
