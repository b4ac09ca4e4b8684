"""EmbeddingGemma: Gemma 3's blocks, whose attention looks both ways."""

from msgspec.structs import replace

from htserve.models import gemma3
from htserve.specs import Attention, Block, Header, ModelSpec
from htserve.specs.encoder import EncoderAttention


def read(gguf: Header) -> ModelSpec:
    gguf.keys_read.add("attention.causal")  # llama.cpp attends both ways whatever this says
    causal = gemma3.read(gguf)
    blocks = {index: _bidirectional(block) for index, block in causal.blocks.items()}
    return replace(causal, blocks=blocks).pooled(gguf)


def _bidirectional(block: Block) -> Block:
    assert isinstance(block.mixer.operator, Attention)
    return replace(block, mixer=replace(block.mixer, operator=EncoderAttention.like(block.mixer.operator)))
