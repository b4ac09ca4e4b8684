"""A random Gemma 4 and its assistant, written without transformers or llama.cpp's converter."""

import math

from tests.builders import seeded
from tests.builders import writer as gguf_writer
from tests.builders.drafters import FFN, HEAD_DIM, N_EMBD, N_HEADS, N_KV_HEADS, N_VOCAB

WINDOW = 24


def build_gemma4(path):
    """Its first block has a ring, and its last two attend to the KV of the two before them."""
    slides = [True, False, True, False, True, False]
    own_kv = {"attn_k": (N_KV_HEADS * HEAD_DIM, N_EMBD), "attn_v": (N_KV_HEADS * HEAD_DIM, N_EMBD)}
    own_kv["attn_k_norm"] = (HEAD_DIM,)
    shapes = {f"blk.{index}.{name}": shape for index in range(4) for name, shape in own_kv.items()}
    return _write(path, "gemma4", slides, {"attention.shared_kv_layers": 2}, shapes)


def build_assistant(path):
    shapes = {"nextn.pre_projection": (N_EMBD, 2 * N_EMBD), "nextn.post_projection": (N_EMBD, N_EMBD)}
    return _write(path, "gemma4-assistant", [True, False], {"embedding_length_out": N_EMBD}, shapes)


def _write(path, architecture, slides, own_keys, own_shapes):
    keys = {"block_count": len(slides), "context_length": 8192, "embedding_length": N_EMBD, "feed_forward_length": FFN}
    keys |= {"attention.head_count": N_HEADS, "attention.head_count_kv": N_KV_HEADS, "rope.freq_base": 1e6}
    keys |= {f"attention.{part}_length{suffix}": HEAD_DIM for part in ("key", "value") for suffix in ("", "_swa")}
    keys |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": slides}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    block = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (N_EMBD,))
    block |= {"attn_q": (N_HEADS * HEAD_DIM, N_EMBD), "attn_output": (N_EMBD, N_HEADS * HEAD_DIM)}
    block |= {"ffn_gate": (FFN, N_EMBD), "ffn_up": (FFN, N_EMBD), "ffn_down": (N_EMBD, FFN)}
    block |= {"attn_q_norm": (HEAD_DIM,), "layer_output_scale": (1,)}
    shapes = {"token_embd": (N_VOCAB, N_EMBD), "output_norm": (N_EMBD,)} | own_shapes
    shapes |= {f"blk.{index}.{name}": shape for index in range(len(slides)) for name, shape in block.items()}

    writer = gguf_writer.start(path, architecture, keys | own_keys, N_VOCAB)
    for name, shape in shapes.items():
        noise = seeded.normal(shape, architecture, name)
        values = 1 + 0.1 * noise if len(shape) == 1 else noise / math.sqrt(shape[-1])
        values /= math.sqrt(HEAD_DIM) if name.endswith("q_norm") else 1  # nothing else scales the scores
        gguf_writer.add_tensor(writer, f"{name}.weight", values, "F32" if len(shape) == 1 else "Q8_0")
    gguf_writer.finish(writer)
    return path
