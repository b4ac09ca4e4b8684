"""Qwen3.5-shaped files that need neither torch nor transformers: a quick small one, and headers of full size."""

import math
import os
from dataclasses import dataclass, replace

import gguf
import numpy as np
from msgspec import structs

from htserve.models import qwen35
from htserve.specs import read_attention
from tests.builders import seeded
from tests.builders import writer as gguf_writer

N_TAPS = 4


@dataclass(frozen=True)
class Shape:
    n_layers: int = 4
    n_embd: int = 128
    ffn: int = 256
    n_heads: int = 8
    n_kv_heads: int = 4
    head_dim: int = 32
    n_key_heads: int = 4
    n_value_heads: int = 8
    gdn_dim: int = 32
    n_vocab: int = 1024
    context_length: int = 8192
    n_experts: int = 0
    mtp: bool = True


QWEN_27B = Shape(64, 5120, 17408, 24, 4, 256, 16, 48, 128, 248_320, 262_144)
QWEN_35B_A3B = Shape(40, 2048, 512, 16, 2, 256, 16, 32, 128, 248_320, 262_144, n_experts=256)


def change_attention(monkeypatch, **fields):
    """From now on, in this process, these files are read as if their attention had such a spec."""
    monkeypatch.setattr(qwen35, "read_attention", lambda header: structs.replace(read_attention(header), **fields))


def build_quick(
    path, *, noise=0.1, seed=0, ends=False, quant="Q8_0", template=gguf_writer.TEMPLATE, metadata=None, **shape
):
    """A random qwen35 that answers with lower-case words, and ends a reply of itself only with `ends`.

    The embedding dominates the residual stream and the MTP layer hands it through, so drafts are accepted often:
    less often as `noise`, the layers' share of the stream, grows.
    """
    shape = Shape(**shape)
    writer = _start(path, shape, template=template, metadata=metadata)
    embedding_std = 0.5 * math.sqrt(2 * shape.n_layers) / noise
    for name, dims in tensor_shapes(shape).items():
        values = seeded.normal(dims, seed, name) / math.sqrt(dims[-1])
        if name.endswith("norm.weight"):
            values = np.ones(dims)
        elif name.endswith("ssm_a"):
            values = np.full(dims, -0.1)
        elif name == "token_embd.weight":
            values *= embedding_std * math.sqrt(shape.n_embd)
        elif name.endswith("eh_proj.weight"):
            values = embedding_std * np.eye(*dims)
        elif name == "output.weight":  # a zero row loses to the best of the others: no lone bytes, no control tokens
            values *= 6
            values[:256] = values[-len(gguf_writer.SPECIAL) : -1 if ends else None] = 0
        gguf_writer.add_tensor(writer, name, values, "F32" if gguf_writer.stays_f32(name, dims) else quant)
    gguf_writer.finish(writer)
    return path


def build_header(path, shape=QWEN_27B, quant="Q4_K_M", *, types=None, metadata=None, **changes):
    """A sparse file, all of whose weights are zero bytes. `types(name, dims)` overrules `quant`."""
    shape = replace(shape, **changes)
    writer = _start(path, shape, metadata=metadata)
    return write_hollow(writer, path, tensor_shapes(shape), types or (lambda name, dims: _type(name, shape, quant)))


def write_hollow(writer, path, shapes, types):
    n_bytes = 0
    for name, dims in shapes.items():
        type = gguf.GGMLQuantizationType["F32" if gguf_writer.stays_f32(name, dims) else types(name, dims)]
        size = math.prod(gguf.quant_shape_to_byte_shape(dims, type))
        writer.add_tensor_info(name, dims, np.dtype(np.float32), size, raw_dtype=type)
        n_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + n_bytes)
    return path


def tensor_shapes(shape):
    n_embd = shape.n_embd
    shapes = {"token_embd.weight": (shape.n_vocab, n_embd), "output.weight": (shape.n_vocab, n_embd)}
    shapes["output_norm.weight"] = (n_embd,)
    for index in range(shape.n_layers + shape.mtp):
        block = {"attn_norm": (n_embd,), "post_attention_norm": (n_embd,)} | _ffn_shapes(shape)
        block |= _attention_shapes(shape) if index % 4 == 3 or index == shape.n_layers else _gdn_shapes(shape)
        if index == shape.n_layers:
            block |= {f"nextn.{name}": (n_embd,) for name in ("enorm", "hnorm", "shared_head_norm")}
            block["nextn.eh_proj"] = (n_embd, 2 * n_embd)
        suffixes = {"ssm_a": "", "ssm_dt": ".bias"}
        shapes |= {f"blk.{index}.{name}{suffixes.get(name, '.weight')}": dims for name, dims in block.items()}
    return shapes


def _attention_shapes(shape):
    queries, keys = shape.n_heads * shape.head_dim, shape.n_kv_heads * shape.head_dim
    return {
        "attn_q": (2 * queries, shape.n_embd),
        "attn_k": (keys, shape.n_embd),
        "attn_v": (keys, shape.n_embd),
        "attn_output": (shape.n_embd, queries),
        "attn_q_norm": (shape.head_dim,),
        "attn_k_norm": (shape.head_dim,),
    }


def _gdn_shapes(shape):
    values = shape.n_value_heads * shape.gdn_dim
    mixed = 2 * shape.n_key_heads * shape.gdn_dim + values
    return {
        "attn_qkv": (mixed, shape.n_embd),
        "attn_gate": (values, shape.n_embd),
        "ssm_alpha": (shape.n_value_heads, shape.n_embd),
        "ssm_beta": (shape.n_value_heads, shape.n_embd),
        "ssm_conv1d": (mixed, N_TAPS),
        "ssm_a": (shape.n_value_heads,),
        "ssm_dt": (shape.n_value_heads,),
        "ssm_norm": (shape.gdn_dim,),
        "ssm_out": (shape.n_embd, values),
    }


def _ffn_shapes(shape):
    shapes = {}
    for suffix, stack in ({"_exps": (shape.n_experts,), "_shexp": ()} if shape.n_experts else {"": ()}).items():
        shapes[f"ffn_gate{suffix}"] = shapes[f"ffn_up{suffix}"] = (*stack, shape.ffn, shape.n_embd)
        shapes[f"ffn_down{suffix}"] = (*stack, shape.n_embd, shape.ffn)
    if shape.n_experts:
        shapes |= {"ffn_gate_inp": (shape.n_experts, shape.n_embd), "ffn_gate_inp_shexp": (shape.n_embd,)}
    return shapes


def _type(name, shape, quant):
    """Q4_K_M gives more bits to the head and, in about half of the layers, to the sensitive matrices."""
    if "eh_proj" in name:
        return "Q8_0"
    if quant != "Q4_K_M":
        return quant
    if not name.startswith("blk."):
        return "Q6_K" if name == "output.weight" else "Q4_K"
    index, eighth = int(name.split(".")[1]), shape.n_layers // 8
    favoured = not eighth <= index < 7 * eighth or (index - eighth) % 3 == 2
    return "Q6_K" if favoured and any(part in name for part in ("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"


def _start(path, shape, **options):
    keys = {
        "block_count": shape.n_layers + shape.mtp,
        "nextn_predict_layers": 1 if shape.mtp else None,
        "context_length": shape.context_length,
        "embedding_length": shape.n_embd,
        "full_attention_interval": 4,
        "attention.head_count": shape.n_heads,
        "attention.head_count_kv": shape.n_kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": shape.head_dim // 4,
        "rope.dimension_sections": [shape.head_dim // 8, 0, 0, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": N_TAPS,
        "ssm.state_size": shape.gdn_dim,
        "ssm.group_count": shape.n_key_heads,
        "ssm.time_step_rank": shape.n_value_heads,
        "ssm.inner_size": shape.n_value_heads * shape.gdn_dim,
    }
    if shape.n_experts:
        keys |= {"expert_count": shape.n_experts, "expert_used_count": min(8, shape.n_experts // 2)}
        keys |= {"expert_feed_forward_length": shape.ffn, "expert_shared_feed_forward_length": shape.ffn}
    else:
        keys["feed_forward_length"] = shape.ffn
    return gguf_writer.start(path, "qwen35moe" if shape.n_experts else "qwen35", keys, shape.n_vocab, **options)
