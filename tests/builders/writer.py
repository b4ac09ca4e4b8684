"""Writes the GGUF files that tests build: metadata, a small tokenizer, and tensors."""

import itertools
import string

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last three ids; the very last ends a reply
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def start(path, architecture, hyperparameters, n_vocab, *, template=TEMPLATE, metadata=None, **writer_options):
    """A writer with the keys under `architecture`, a tokenizer and any other `metadata`. A None value is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    keys = {f"{architecture}.{key}": value for key, value in hyperparameters.items()}
    for key, value in (
        keys | tokenizer_keys(n_vocab) | {"tokenizer.chat_template": template} | (metadata or {})
    ).items():
        if value is not None:
            type = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type == gguf.GGUFValueType.INT32 else type)
    return writer


def tokenizer_keys(n_vocab):
    """A byte-level BPE: the 256 bytes, then short lower-case words, then `SPECIAL`."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    letters = string.ascii_lowercase
    words = ("".join(word) for n in (1, 2, 3) for word in itertools.product("Ġ" + letters, *[letters] * n))
    merged = list(itertools.islice(words, n_vocab - len(single) - len(SPECIAL)))
    types = [gguf.TokenType.NORMAL] * (n_vocab - len(SPECIAL)) + [gguf.TokenType.CONTROL] * len(SPECIAL)
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": single + merged + SPECIAL,
        "token_type": [int(type) for type in types],
        "merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        "bos_token_id": n_vocab - len(SPECIAL),
        "eos_token_id": n_vocab - 1,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def stays_f32(name, shape):
    """Whether quantizing leaves this tensor as it is."""
    return len(shape) == 1 or "conv1d" in name or "ffn_gate_inp" in name


def add_tensor(writer, name, values, type="F32"):
    stored = gguf.quantize(np.ascontiguousarray(values, np.float32), Type[type])
    writer.add_tensor(name, stored, raw_dtype=Type[type])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
