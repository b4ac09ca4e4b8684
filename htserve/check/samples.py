"""Two small models of random weights that between them have every operator, at the largest head sizes."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

WIDTH, N_VOCAB = 256, 512
N_EXPERTS = 4  # a token takes them all, so that no rounding can change its choice

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Sample:
    architecture: str
    keys: dict[str, int]
    blocks: list[Shapes]

    def write(self, folder: Path) -> Path:
        path = folder / f"{self.architecture}.gguf"
        writer, rng = gguf.GGUFWriter(path, self.architecture), np.random.default_rng(0)
        sizes = {"block_count": len(self.blocks), "embedding_length": WIDTH, "context_length": 512}
        for key, value in (sizes | self.keys).items():
            writer.add_uint32(f"{self.architecture}.{key}", value)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_token_list([str(token) for token in range(N_VOCAB)])
        shapes: Shapes = {"token_embd": (N_VOCAB, WIDTH), "output": (N_VOCAB, WIDTH), "output_norm": (WIDTH,)}
        shapes |= {f"blk.{i}.{name}": shape for i, block in enumerate(self.blocks) for name, shape in block.items()}
        for name, shape in shapes.items():
            values, type = _tensor(name, shape, rng)
            writer.add_tensor(name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight", values, raw_dtype=type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> tuple[NDArray[np.generic], Type]:
    """Matrices keep their input's size, and mostly have the types of a Q4_K_M file."""
    if len(shape) == 1:
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32), Type.F32
    std = shape[-1] ** -0.5
    if shape[-1] % 256:
        type = Type.F32 if shape[-1] % 32 else Type.Q8_0
        return gguf.quantize(rng.normal(0, std, shape).astype(np.float32), type), type
    type = Type.Q6_K if "down" in name else Type.Q4_K
    blocks = rng.integers(0, 256, (math.prod(shape) // 256, gguf.GGML_QUANT_SIZES[type][1]), np.uint8)
    halves = blocks.view(np.float16)
    if type == Type.Q4_K:  # each minimum is 7.5 times its scale, which centres the weights
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
        scales, unit = halves[:, :2], np.array([1, 7.5])
    else:
        scales, unit = halves[:, -1:], np.array([1.0])
    scales[:] = unit
    scales[:] = unit * std / gguf.dequantize(blocks, type).std()
    return blocks.reshape(*shape[:-1], -1), type


def _ffn(suffix: str = "", *stack: int) -> Shapes:
    return {f"ffn_{part}{suffix}": (*stack, WIDTH, WIDTH) for part in ("gate", "up", "down")}


_QWEN_BLOCK: Shapes = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)} | _ffn()
_DELTA_NET: Shapes = {
    "attn_qkv": (512, WIDTH),
    "attn_gate": (256, WIDTH),
    "ssm_alpha": (2, WIDTH),
    "ssm_beta": (2, WIDTH),
    "ssm_conv1d": (512, 4),
    "ssm_a": (2,),
    "ssm_dt.bias": (2,),
    "ssm_norm": (128,),
    "ssm_out": (WIDTH, 256),
}
_ATTENTION: Shapes = {
    "attn_q": (1024, WIDTH),
    "attn_k": (256, WIDTH),
    "attn_v": (256, WIDTH),
    "attn_q_norm": (256,),
    "attn_k_norm": (256,),
    "attn_output": (WIDTH, 512),
}
_LATENT_ATTENTION: Shapes = {
    "attn_norm": (WIDTH,),
    "attn_q": (384, WIDTH),
    "attn_kv_a_mqa": (576, WIDTH),
    "attn_kv_a_norm": (512,),
    "attn_k_b": (2, 512, 128),
    "attn_v_b": (2, 128, 512),
    "attn_output": (WIDTH, 256),
}
_EXPERTS: Shapes = {"ffn_norm": (WIDTH,), "ffn_gate_inp": (N_EXPERTS, WIDTH)} | _ffn("_exps", N_EXPERTS)

HYBRID = Sample(
    "qwen35",
    {
        "full_attention_interval": 2,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.key_length": 256,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 1,
        "ssm.time_step_rank": 2,
        "ssm.inner_size": 256,
    },
    [_QWEN_BLOCK | _DELTA_NET, _QWEN_BLOCK | _ATTENTION],
)
SPARSE = Sample(
    "deepseek2",
    {
        "attention.head_count": 2,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
        "expert_count": N_EXPERTS,
        "expert_used_count": N_EXPERTS,
    },
    [_LATENT_ATTENTION | _EXPERTS],
)
SAMPLES = {"Attention and DeltaNet": HYBRID, "Latent attention and experts": SPARSE}
