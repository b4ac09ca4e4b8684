"""The published sizes of Gemma 4, gpt-oss, Qwen3-Embedding, a drafter and Qwen's vision tower, for synth_gguf.py."""

from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from synth_tensors import Tensor, constant, head, is_sensitive, matrix


def add_shared_hyperparameters(writer: gguf.GGUFWriter, layers: int, hidden: int, ffn: int, heads: int) -> None:
    writer.add_block_count(layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(1e-6)


@dataclass(frozen=True)
class Gemma4:
    layers: int
    hidden: int
    ffn: int
    heads: int
    local_kv_heads: int
    global_kv_heads: int
    window: int = 1024
    context: int = 262_144
    experts: int = 0
    shared_kv_layers: int = 0
    layer_input: int = 0  # the sizes that have it also project their global layers' values

    architecture, vocab, local_dim, global_dim, expert_ffn = "gemma4", 262_144, 256, 512, 704

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        add_shared_hyperparameters(writer, self.layers, self.hidden, self.ffn, self.heads)
        local = [index % 6 != 5 for index in range(self.layers)]
        writer.add_head_count_kv([self.local_kv_heads if is_local else self.global_kv_heads for is_local in local])
        writer.add_sliding_window_pattern(local)
        integers = {
            "context_length": self.context,
            "attention.sliding_window": self.window,
            "attention.shared_kv_layers": self.shared_kv_layers,
            "embedding_length_per_layer_input": self.layer_input,
        }
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            integers |= {key: self.global_dim, f"{key}_swa": self.local_dim}
        if self.experts:
            integers |= {"expert_count": self.experts, "expert_used_count": 8}
            integers["expert_feed_forward_length"] = self.expert_ffn
        for key, value in integers.items():
            writer.add_uint32(f"{writer.arch}.{key}", value)
        writer.add_rope_freq_base(1e6)
        writer.add_final_logit_softcapping(30.0)

    def tensors(self, base: Type, high: Type) -> Iterator[Tensor]:
        turned = np.arange(self.global_dim // 2) < self.global_dim // 8
        yield Tensor("rope_freqs.weight", turned.shape, Type.F32, lambda: np.where(turned, 1, 1e30).astype(np.float32))
        yield head("token_embd.weight", self.vocab, self.hidden, high)
        # Random weights here keep the tied head from always repeating the last token.
        yield matrix("output_norm.weight", (self.hidden,), Type.F32, 1.0)
        if self.layer_input:
            yield matrix("per_layer_token_embd.weight", (self.vocab, self.layers * self.layer_input), high)
            yield matrix("per_layer_model_proj.weight", (self.layers * self.layer_input, self.hidden), base)
            yield constant("per_layer_proj_norm.weight", self.layer_input)
        for index in range(self.layers):
            upper = high if is_sensitive(index, self.layers) else base
            yield from self._attention(index, base, upper)
            yield from self._ffn(f"blk.{index}.", base, upper)

    def _attention(self, index: int, base: Type, upper: Type) -> Iterator[Tensor]:
        p, is_local = f"blk.{index}.", index % 6 != 5
        dim, kv_heads = (self.local_dim, self.local_kv_heads) if is_local else (self.global_dim, self.global_kv_heads)
        yield matrix(p + "attn_q.weight", (self.heads * dim, self.hidden), base)
        yield constant(p + "attn_q_norm.weight", dim)
        if index < self.layers - self.shared_kv_layers:
            yield matrix(p + "attn_k.weight", (kv_heads * dim, self.hidden), base)
            yield constant(p + "attn_k_norm.weight", dim, dim**-0.5)
            if is_local or self.layer_input:
                yield matrix(p + "attn_v.weight", (kv_heads * dim, self.hidden), upper)
        yield matrix(p + "attn_output.weight", (self.hidden, self.heads * dim), base)

    def _ffn(self, p: str, base: Type, upper: Type) -> Iterator[Tensor]:
        """K-quants need rows of whole 256s, which the sparse size's down projections lack."""
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        down = upper if self.ffn % 256 == 0 else Type.Q5_0 if upper == Type.Q4_K else Type.Q8_0
        yield matrix(p + "ffn_gate.weight", (self.ffn, self.hidden), base)
        yield matrix(p + "ffn_up.weight", (self.ffn, self.hidden), base)
        yield matrix(p + "ffn_down.weight", (self.hidden, self.ffn), down)
        if self.experts:
            norms += "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
            yield matrix(p + "ffn_gate_inp.weight", (self.experts, self.hidden), Type.F32)
            yield constant(p + "ffn_gate_inp.scale", self.hidden, self.hidden**0.5)
            yield matrix(p + "ffn_gate_up_exps.weight", (self.experts, 2 * self.expert_ffn, self.hidden), base)
            yield matrix(p + "ffn_down_exps.weight", (self.experts, self.hidden, self.expert_ffn), down)
            yield constant(p + "ffn_down_exps.scale", self.experts)
        if self.layer_input:
            norms.append("post_norm")
            yield matrix(p + "inp_gate.weight", (self.layer_input, self.hidden), base)
            yield matrix(p + "proj.weight", (self.hidden, self.layer_input), base)
        yield from (constant(f"{p}{name}.weight", self.hidden) for name in norms)
        yield constant(p + "layer_output_scale.weight", 1)


@dataclass(frozen=True)
class GptOss:
    layers: int
    experts: int

    architecture, vocab, hidden, heads, kv_heads, head_dim = "gpt-oss", 201_088, 2880, 64, 8, 64

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        add_shared_hyperparameters(writer, self.layers, self.hidden, self.hidden, self.heads)
        integers = {
            "context_length": 131_072,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.sliding_window": 128,
            "expert_count": self.experts,
            "expert_used_count": 4,
            "expert_feed_forward_length": self.hidden,
            "rope.scaling.original_context_length": 4096,
        }
        for key, value in integers.items():
            writer.add_uint32(f"{writer.arch}.{key}", value)
        writer.add_rope_freq_base(150_000.0)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32.0)

    def tensors(self, base: Type, high: Type) -> Iterator[Tensor]:
        """Whatever the quantization's name, the experts are MXFP4 and the rest Q8_0, as in the usual files."""
        yield matrix("token_embd.weight", (self.vocab, self.hidden), Type.Q8_0, 4.0)
        yield head("output.weight", self.vocab, self.hidden, Type.Q8_0)
        yield constant("output_norm.weight", self.hidden)
        queries, keys, stack = self.heads * self.head_dim, self.kv_heads * self.head_dim, (self.experts, self.hidden)
        biased = {
            "attn_q": ((queries, self.hidden), Type.Q8_0),
            "attn_k": ((keys, self.hidden), Type.Q8_0),
            "attn_v": ((keys, self.hidden), Type.Q8_0),
            "attn_output": ((self.hidden, queries), Type.Q8_0),
            "ffn_gate_inp": (stack, Type.F32),
        } | {f"ffn_{part}_exps": ((*stack, self.hidden), Type.MXFP4) for part in ("gate", "up", "down")}
        for p in (f"blk.{index}." for index in range(self.layers)):
            yield constant(p + "attn_norm.weight", self.hidden)
            yield constant(p + "post_attention_norm.weight", self.hidden)
            yield constant(p + "attn_sinks.weight", self.heads)
            for name, (shape, kind) in biased.items():
                yield matrix(f"{p}{name}.weight", shape, kind)
                yield matrix(f"{p}{name}.bias", shape[:-1], Type.F32, 0.02)


@dataclass(frozen=True)
class Qwen3:
    """The blocks that `QwenEmbedding` and `DFlash` share."""

    vocab: int
    layers: int
    hidden: int
    ffn: int
    heads: int
    context: int

    kv_heads, head_dim = 8, 128

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        add_shared_hyperparameters(writer, self.layers, self.hidden, self.ffn, self.heads)
        writer.add_context_length(self.context)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_freq_base(1e6)

    def tensors(self, base: Type, high: Type) -> Iterator[Tensor]:
        n, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"attn_q": (queries, n), "attn_k": (keys, n), "attn_v": (keys, n), "attn_output": (n, queries)}
        shapes |= {"ffn_gate": (self.ffn, n), "ffn_up": (self.ffn, n), "ffn_down": (n, self.ffn)}
        norms = {"attn": n, "ffn": n, "attn_q": self.head_dim, "attn_k": self.head_dim}
        yield constant("output_norm.weight", n)
        for p in (f"blk.{index}." for index in range(self.layers)):
            yield from (matrix(f"{p}{name}.weight", shape, base) for name, shape in shapes.items())
            yield from (constant(f"{p}{name}_norm.weight", size) for name, size in norms.items())


class QwenEmbedding(Qwen3):
    architecture = "qwen3"

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        super().add_hyperparameters(writer)
        writer.add_pooling_type(gguf.PoolingType.LAST)

    def tensors(self, base: Type, high: Type) -> Iterator[Tensor]:
        yield matrix("token_embd.weight", (self.vocab, self.hidden), high, 1.0)
        yield from super().tensors(base, high)


class DFlash(Qwen3):
    """For the 27B, whose embedding and head it uses. Its drafts are never right, so it shows only what they cost."""

    architecture, taps = "dflash", (2, 17, 32, 47, 62)

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        super().add_hyperparameters(writer)
        writer.add_uint32("dflash.block_size", 16)
        writer.add_array("dflash.target_layers", self.taps)
        writer.add_mask_token_id(0)

    def tensors(self, base: Type, high: Type) -> Iterator[Tensor]:
        yield matrix("fc.weight", (self.hidden, len(self.taps) * self.hidden), base)
        yield constant("enc.output_norm.weight", self.hidden)
        yield from super().tensors(base, high)


@dataclass(frozen=True)
class QwenTower:
    """The mmproj file of the larger sizes of Qwen3.5, in F16."""

    target_hidden: int

    markers = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
    layers, hidden, ffn, heads, patch, grid = 27, 1152, 4304, 16, 16, 48

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        integers = {"block_count": self.layers, "embedding_length": self.hidden, "feed_forward_length": self.ffn}
        integers |= {"attention.head_count": self.heads, "patch_size": self.patch, "image_size": self.patch * self.grid}
        for key, value in (integers | {"projection_dim": self.target_hidden, "spatial_merge_size": 2}).items():
            writer.add_uint32(f"clip.vision.{key}", value)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("qwen3vl_merger")
        writer.add_vision_use_gelu(True)
        writer.add_vision_attention_layernorm_eps(1e-6)
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)

    def tensors(self) -> Iterator[Tensor]:
        n = self.hidden
        shapes, norms = {"mm.0": (4 * n, 4 * n), "mm.2": (self.target_hidden, 4 * n)}, ["v.post_ln"]
        for p in (f"v.blk.{index}." for index in range(self.layers)):
            shapes |= {p + "attn_qkv": (3 * n, n), p + "attn_out": (n, n)}
            shapes |= {p + "ffn_up": (self.ffn, n), p + "ffn_down": (n, self.ffn)}
            norms += p + "ln1", p + "ln2"
        for name, shape in shapes.items():
            yield from (matrix(f"{name}.weight", shape, Type.F16), constant(f"{name}.bias", shape[0], 0.0))
        for name in norms:
            yield from (constant(f"{name}.weight", n), constant(f"{name}.bias", n, 0.0))
        for frame in "", ".1":
            yield matrix(f"v.patch_embd.weight{frame}", (n, 3, self.patch, self.patch), Type.F16, 0.02)
        yield constant("v.patch_embd.bias", n, 0.0)
        yield matrix("v.position_embd.weight", (self.grid**2, n), Type.F32)


FAMILIES: dict[str, Gemma4 | GptOss | QwenEmbedding | DFlash] = {
    "dflash-27b": DFlash(248_320, 5, 5120, 17408, 32, 262_144),
    "embed-0.6b": QwenEmbedding(151_669, 28, 1024, 3072, 16, 32_768),
    "gemma4-31b": Gemma4(60, 5376, 21504, 32, 16, 4),
    "gemma4-26b-a4b": Gemma4(30, 2816, 2112, 16, 8, 2, experts=128),
    "gemma4-e4b": Gemma4(42, 2560, 10240, 8, 2, 2, window=512, context=131_072, shared_kv_layers=18, layer_input=256),
    "gpt-oss-20b": GptOss(24, 32),
    "gpt-oss-120b": GptOss(36, 128),
}
