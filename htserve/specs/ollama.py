"""Ollama converts some families itself, to other keys and tensors than llama.cpp does. Such a file is not damaged."""

from htserve.errors import UserError
from htserve.specs.header import Header

READABLE = ("qwen35", "qwen35moe", "qwen3next")
OWN_ARCHITECTURES = ("gptoss", "glm4moelite")
OWN_KEYS = ("vision.block_count", "rope.global.freq_base")
BUNDLED = ("v.", "a.", "mm.", "mtp.")  # how the names start of its towers' tensors, and of an unconverted MTP layer's


def take_or_refuse_ollamas(gguf: Header) -> None:
    bundled = [tensor.name for tensor in gguf.checkpoint.headers[0].tensors if tensor.name.startswith(BUNDLED)]
    if gguf.architecture in READABLE:
        gguf.tensors_read.update(bundled)
    elif bundled or gguf.architecture in OWN_ARCHITECTURES or any(key in gguf for key in OWN_KEYS):
        raise UserError(
            f"{gguf.metadata.source} is Ollama's own conversion of a {gguf.architecture} model, whose layout htserve "
            "does not read. Use a GGUF file of that model from the Hugging Face hub."
        )
