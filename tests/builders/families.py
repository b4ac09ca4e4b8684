"""Small seeded transformers models of the further families. Only llama.cpp's own converter writes them as GGUF."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from tests import llama_cpp
from tests.builders import models, seeded
from tests.builders.models import COMMON, EXPERTS, HYBRID, LATENT

WINDOW = 24


class Family(NamedTuple):
    model: str  # transformers' class
    config: dict
    adds_one: str | None = None  # norms whose names hold this scale by 1 + w
    vision: dict | None = None  # the rest of the configuration, for a class that cannot do without a tower
    mtp: Callable | None = None  # adds that layer under the names that its checkpoints have
    transposed: str | None = None  # its checkpoints hold the tensors whose names have this the other way round


def rope(theta=10_000.0, **fields):
    return {"rope_type": "default", "rope_theta": theta, **fields}


def add_qwen_mtp(model):
    models.add_mtp(model, own_vocabulary=False)


def add_glm_mtp(model):
    """It is saved as one more layer, which the model's forward pass stops short of."""
    models.add_mtp(model, own_vocabulary=True)
    model.__dict__["mtp"] = mtp = model._modules.pop("mtp").eval().requires_grad_(False)
    (layer,), head = mtp.layers, torch.nn.ModuleDict({"norm": mtp.norm, "head": mtp.head})
    layer.eh_proj, layer.enorm, layer.hnorm = mtp.fc, mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden
    layer.embed_tokens, layer.shared_head = mtp.embed_tokens, head
    model.model.layers.append(layer)
    model.config.num_nextn_predict_layers = model.config.__dict__["num_nextn_predict_layers"] = 1


GEMMA = {"head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 10.0}
GEMMA3_ROPES = {"sliding_attention": rope(), "full_attention": rope(1e6, rope_type="linear", factor=8.0)}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {**GEMMA, "layer_types": [LOCAL, GLOBAL] * 2, "global_head_dim": 128, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA4_SMALL = {"num_hidden_layers": 6, "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL], "head_dim": 64}
GEMMA4_SMALL |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": COMMON["vocab_size"]}
GPT_OSS = {"head_dim": 64, "sliding_window": WINDOW, "intermediate_size": 96, "num_local_experts": 8}
GPT_OSS |= {"rope_parameters": rope(150_000.0, rope_type="yarn", factor=16.0, original_max_position_embeddings=64)}
MUSE = {"head_dim": 32, "sliding_window": WINDOW, "output_multiplier": 0.8, "qk_scale_factor": 1.5}
MUSE_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
MUSE_VISION = {"vision_config": MUSE_TOWER, "out_hidden_size": 128, "projector_hidden_size": 32}
LONG_ROPE = {"short_factor": [1 + i / 50 for i in range(12)], "long_factor": [1.0 + i for i in range(12)]}
PHI3 = {"num_attention_heads": 4, "num_key_value_heads": 2, "original_max_position_embeddings": WINDOW}
PHI3 |= {"rope_parameters": rope(rope_type="longrope", partial_rotary_factor=0.75, **LONG_ROPE)}
QWEN_NEXT = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 96}
QWEN_VL = {"head_dim": 32, "rope_parameters": rope(mrope_section=[6, 5, 5], mrope_interleaved=True)}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 128}
QWEN_TOWER |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": [0]}
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "routed_scaling_factor": 1.8}
KIMI = LATENT | GLM | {"n_group": 1, "topk_group": 1, "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
KIMI_YARN = {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI |= {"rope_parameters": rope(50_000.0, rope_type="yarn", original_max_position_embeddings=32, **KIMI_YARN)}

FAMILIES = {
    "gemma3": Family(
        "Gemma3ForCausalLM",
        {**GEMMA, "num_hidden_layers": 7, "query_pre_attn_scalar": 32, "rope_parameters": GEMMA3_ROPES},
        adds_one="norm",
    ),
    "gemma4": Family("Gemma4ForCausalLM", {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    "gemma4-moe": Family("Gemma4ForCausalLM", GEMMA4 | GEMMA4_EXPERTS),
    "gemma4-small": Family("Gemma4ForCausalLM", GEMMA4 | GEMMA4_SMALL),
    "gpt-oss": Family("GptOssForCausalLM", GPT_OSS),
    "muse-glimmer": Family("MuseGlimmerForConditionalGeneration", MUSE, adds_one="layernorm", vision=MUSE_VISION),
    "phi3": Family("Phi3ForCausalLM", PHI3),
    "qwen3next": Family("Qwen3NextForCausalLM", QWEN_NEXT, adds_one="norm", mtp=add_qwen_mtp),
    "qwen3vl": Family("Qwen3VLForConditionalGeneration", QWEN_VL, vision={"vision_config": QWEN_TOWER}),
    "qwen3vlmoe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        QWEN_VL | EXPERTS,
        vision={"vision_config": QWEN_TOWER},
        transposed=".experts.",
    ),
    "glm4moe": Family(
        "Glm4MoeForCausalLM", {**GLM, "head_dim": 64, "attention_bias": True, "use_qk_norm": True}, mtp=add_glm_mtp
    ),
    "glm-4.7-flash": Family(
        "Glm4MoeLiteForCausalLM", LATENT | GLM | {"v_head_dim": 96, "scoring_func": "sigmoid"}, mtp=add_glm_mtp
    ),
    "kimi-k2": Family("DeepseekV3ForCausalLM", KIMI),
}


def build(name, **changes):
    """fp32, with weights that all matter, and that depend only on their names."""
    family = FAMILIES[name]
    cls = getattr(transformers, family.model)
    fields = copy.deepcopy(COMMON | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]) | family.config)
    fields |= changes
    if family.vision:
        fields = {"text_config": fields, "tie_word_embeddings": False, **family.vision}
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = cls._from_config(cls.config_class(**fields), **options)
    if family.mtp:
        family.mtp(model)
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        noise = torch.from_numpy(seeded.normal(tensor.shape, key))
        if "norm" in key or "scal" in key:
            adds_one = family.adds_one and family.adds_one in key and "linear_attn" not in key
            tensor.copy_(0.2 * noise + (not adds_one))
            if "k_norm" in key and name.startswith("gemma4"):  # nothing else scales its scores
                tensor *= len(tensor) ** -0.5
            if key.endswith("router.scale"):  # Gemma 4 divides by as much
                tensor *= len(tensor) ** 0.5
        elif key.endswith("A_log"):
            tensor.copy_(noise - 2)
        elif tensor.ndim == 1 or key.endswith("bias"):
            tensor.copy_(0.2 * noise)
        else:
            gain = 3 if key.endswith(("head.weight", "embed_tokens.weight")) else 1
            tensor.copy_(gain * noise / math.sqrt(tensor.shape[-1]))
    return model


def convert(name, folder, **changes):
    """The model, and the converter's F32 file of it."""
    model, saved = build(name, **changes), build(name, **changes)
    for key, tensor in saved.named_parameters():
        if FAMILIES[name].transposed and FAMILIES[name].transposed in key:
            tensor.data = tensor.data.mT.contiguous()
    return model, llama_cpp.convert(saved, folder)
