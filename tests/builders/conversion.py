"""Writes a transformers model as llama.cpp's converter would."""

import itertools
import re

import gguf
import numpy as np
import torch

from tests.builders import writer as gguf_writer

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down") for s in ("", "s")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in ("gate_up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    "embed_tokens": "nextn.embed_tokens",
    "head": "nextn.shared_head_head",
}
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def write_gguf(
    model, architecture, path, *, quantized=False, fused=False, joined_kv=False, sidecar=False, **writer_options
):
    """quantized: matrices are a mix of Q8_0 and F16, and the model's weights are rounded to match.
    fused: one tensor for q, k and v, for each pair of Gated DeltaNet inputs, and for the experts' gate and up.
    joined_kv: DeepSeek's older layout, with attn_kv_b in place of attn_k_b and attn_v_b.
    sidecar: the MTP layer goes into a file of its own. writer_options: see `writer.start`.
    """
    config, hybrid = model.config, architecture.startswith("qwen35")
    weights, places = _flatten(model)
    places = _rearrange(places, config, architecture, fused, joined_kv)

    types = itertools.cycle(["Q8_0", "F16", "Q8_0", "Q8_0", "F16"] if quantized else ["F32"])
    tensors = {}
    for name, place in sorted(places.items()):
        values = weights[place].numpy()
        if name.endswith("ssm_a"):
            values = -np.exp(values)
        elif hybrid and name.endswith("norm.weight") and "ssm_norm" not in name:
            values = values + 1
        type = gguf.GGMLQuantizationType["F32" if gguf_writer.stays_f32(name, values.shape) else next(types)]
        tensors[name] = stored, _ = gguf.quantize(values, type), type
        if type.name != "F32":
            weights[place] = torch.from_numpy(gguf.dequantize(stored, type).astype(np.float32))
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), gguf.GGMLQuantizationType.F32

    def write(path, names, n_mtp):
        keys = _hyperparameters(config, architecture, n_mtp, joined_kv)
        writer = gguf_writer.start(path, architecture, keys, config.vocab_size, **writer_options)
        for name in names:
            writer.add_tensor(name, tensors[name][0], raw_dtype=tensors[name][1])
        gguf_writer.finish(writer)

    mtp = [name for name in tensors if name.startswith(f"blk.{config.num_hidden_layers}.")]
    if sidecar:
        write(path, [name for name in tensors if name not in mtp], 0)
        write(path.with_name(f"mtp-{path.name}"), [name for name in tensors if not name.startswith("blk.")] + mtp, 1)
    else:
        write(path, tensors, int(bool(mtp)))


def _flatten(model):
    """Makes every weight a view of one vector, and gives their places in it by GGUF name.

    Places can be permuted, cut and joined as the weights would be, and still lead back to them after rounding.
    """
    tensors = model.state_dict(keep_vars=True)
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    weights = torch.cat([tensor.flatten() for tensor in tensors.values()])
    places, start = {}, 0
    for name, tensor in tensors.items():
        stop = start + tensor.numel()
        tensor.data = weights[start:stop].view(tensor.shape)
        places[gguf_name(name, model.config.num_hidden_layers)] = torch.arange(start, stop).view(tensor.shape)
        start = stop
    return weights, places


def gguf_name(name, n_layers):
    pattern = r"(?:(mtp)\.(?:layers\.0\.)?|model\.layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?"
    mtp, layer, stem, suffix = re.fullmatch(pattern, name).groups()
    prefix = f"blk.{n_layers}." if mtp else f"blk.{layer}." if layer else ""
    return prefix + NAMES[stem] + (suffix or "")


def _rearrange(places, config, architecture, fused, joined_kv):
    result = {}
    for name, place in places.items():
        if architecture in ("llama", "mistral3") and re.search(r"attn_[qk]\.", name):
            # A rotated pair becomes neighbours.
            place = place.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("qwen35"):
            name, place = name.replace("ffn_norm", "post_attention_norm"), _reorder_value_heads(name, place, config)
        if "attn_kv_b" in name and not joined_kv:
            heads = place.unflatten(0, (config.num_attention_heads, -1))
            result[name.replace("kv_b", "k_b")] = heads[:, : config.qk_nope_head_dim].transpose(1, 2).contiguous()
            result[name.replace("kv_b", "v_b")] = heads[:, config.qk_nope_head_dim :].contiguous()
        elif "ffn_gate_up_exps" in name and not fused:
            for part, half in zip(("gate", "up"), place.chunk(2, dim=1), strict=True):
                result[name.replace("gate_up", part)] = half.contiguous()
        else:
            result[name] = place
    for joint, parts in FUSIONS.items() if fused else ():
        for first in [name for name in result if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in result for name in names):
                result[first.replace(parts[0], joint)] = torch.cat([result.pop(name) for name in names])
    return result


def _reorder_value_heads(name, place, config):
    """Value head k * R + r of the checkpoint goes to place r * K + k."""
    n_keys, n_values = config.linear_num_key_heads, config.linear_num_value_heads

    def reordered(rows):
        return rows.unflatten(0, (n_keys, n_values // n_keys, -1)).transpose(0, 1).flatten(0, 2)

    if re.search(r"attn_qkv|ssm_conv1d", name):
        n_shared = 2 * n_keys * config.linear_key_head_dim
        return torch.cat([place[:n_shared], reordered(place[n_shared:])]).flatten(1)
    if re.search(r"attn_gate|ssm_a|ssm_beta|ssm_dt", name):
        return reordered(place)
    return reordered(place.T).T.contiguous() if "ssm_out" in name else place


def _hyperparameters(config, architecture, n_mtp, joined_kv):
    fields, rope = config.to_dict(), config.rope_parameters
    head_dim = fields.get("head_dim") or config.hidden_size // config.num_attention_heads
    scaled = rope["rope_type"] in ("linear", "yarn")
    keys = {
        "block_count": config.num_hidden_layers + n_mtp,
        "nextn_predict_layers": n_mtp or None,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": fields.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": fields.get("head_dim"),
        "attention.value_length": fields.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": rope["factor"] if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings") if scaled else None,
        "expert_count": fields.get("n_routed_experts") or getattr(config, "num_experts", None),
        "expert_used_count": fields.get("num_experts_per_tok"),
        "expert_feed_forward_length": fields.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": fields.get("shared_expert_intermediate_size"),
    }
    if architecture == "mistral3":
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if architecture.startswith("qwen35"):
        keys |= {
            "full_attention_interval": 4,
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types] + [False] * n_mtp,
            "rope.dimension_count": int(head_dim * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    return keys | _deepseek_hyperparameters(config, joined_kv) if architecture == "deepseek2" else keys


def _deepseek_hyperparameters(config, joined_kv):
    key_dim, log_multiplier = config.qk_nope_head_dim + config.qk_rope_head_dim, config.rope_parameters.get("mscale")
    keys = {
        "leading_dense_block_count": config.first_k_dense_replace,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.yarn_log_multiplier": log_multiplier and 0.1 * log_multiplier,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob or None,
        "expert_gating_func": 2 if config.model_type == "deepseek_v3" else None,
    }
    if joined_kv:
        return keys | {"attention.key_length": key_dim, "attention.value_length": config.v_head_dim}
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": key_dim,
        "attention.value_length_mla": config.v_head_dim,
    }
