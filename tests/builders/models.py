"""Small seeded transformers models of every architecture, each written as a GGUF file: the tests' reference."""

import copy
import math

import torch
import transformers

from tests.builders import seeded
from tests.builders.conversion import gguf_name, write_gguf

# Named cases that between them take every path through the loader and the layers: `build(path=path, **CASES[name])`.
CASES = {
    "llama": {"architecture": "llama", "tied": True},
    "llama-linear": {"architecture": "llama", "rope": "linear", "quantized": True},
    "llama-llama3": {"architecture": "llama", "rope": "llama3", "fused": True},
    "llama-yarn": {"architecture": "llama", "rope": "yarn"},
    "mixtral": {"architecture": "llama", "experts": True, "quantized": True},
    "mistral3": {"architecture": "mistral3", "rope": "yarn", "quantized": True},
    "qwen2": {"architecture": "qwen2", "quantized": True},
    "qwen2-fused": {"architecture": "qwen2", "fused": True, "rope": "yarn"},
    "qwen3": {"architecture": "qwen3", "quantized": True, "tied": True},
    "qwen35": {"architecture": "qwen35", "quantized": True},
    "qwen35-fused": {"architecture": "qwen35", "fused": True, "mtp_vocabulary": True},
    "qwen35-sidecar": {"architecture": "qwen35", "sidecar": True, "tied": True},
    "qwen3moe": {"architecture": "qwen3moe", "quantized": True},
    "qwen35moe": {"architecture": "qwen35moe", "quantized": True},
    "qwen35moe-fused": {"architecture": "qwen35moe", "fused": True},
    "deepseek-v3": {"architecture": "deepseek2", "rope": "yarn", "quantized": True, "mtp_vocabulary": True},
    "deepseek-v3-joined": {"architecture": "deepseek2", "joined_kv": True, "fused": True},
    "deepseek-v2-lite": {"architecture": "deepseek2", "lite": True, "rope": "yarn", "joined_kv": True, "mtp": False},
}
SPARSE = [name for name in CASES if name.startswith(("mixtral", "deepseek")) or "moe" in name]
DENSE = [name for name in CASES if name not in SPARSE]

COMMON = {
    "vocab_size": 600,  # ends in a partial word of a grammar mask, and in a partial tile
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
}
HYBRID = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
# DeepSeek's own head sizes, which take the attention kernel's halved path.
REAL_LATENT = {
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "hidden_size": 160,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
CONFIGS = {
    "llama": ("LlamaConfig", {"head_dim": 32}),
    "mistral3": ("Ministral3Config", {"head_dim": 32}),
    "qwen2": ("Qwen2Config", {"hidden_size": 256}),
    "qwen3": ("Qwen3Config", {"head_dim": 64}),
    "qwen3moe": ("Qwen3MoeConfig", {"head_dim": 32, "norm_topk_prob": True, **EXPERTS}),
    "qwen35": ("Qwen3_5TextConfig", HYBRID),
    "qwen35moe": ("Qwen3_5MoeTextConfig", {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 96}),
    "deepseek2": ("DeepseekV3Config", {**LATENT, "n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}),
}
MIXTRAL_CONFIG = (
    "MixtralConfig",
    {"head_dim": 32, "intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2},
)
LITE_CONFIG = ("DeepseekV2Config", {**LATENT, "q_lora_rank": None, "n_group": 1, "topk_group": 1})
ROPES = {
    None: {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def build(
    architecture,
    path,
    *,
    seed=0,
    rope=None,
    tied=False,
    lite=False,
    experts=False,
    mtp=True,
    mtp_vocabulary=False,
    config=None,
    **layout,
):
    """Writes `path`, and returns the fp32 transformers model that holds exactly the file's weights.

    lite: DeepSeek V2 Lite's kind, with direct queries and a softmax router. experts: Mixtral's kind of llama.
    mtp: adds the layer to the architectures that have one. mtp_vocabulary gives it its own embedding and head.
    config: overrules fields of the transformers configuration. layout: see `write_gguf`.
    """
    name, fields = LITE_CONFIG if lite else MIXTRAL_CONFIG if experts else CONFIGS[architecture]
    rope_parameters = {"rope_theta": 10_000.0, **ROPES[rope]}
    if architecture.startswith("qwen35"):
        rope_parameters |= {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    if architecture == "deepseek2" and rope == "yarn":
        rope_parameters |= dict.fromkeys(["mscale", "mscale_all_dim"], 0.707 if lite else 1.0)
    if architecture == "mistral3":  # queries grow at each multiple of the original context, so that is short
        rope_parameters |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        rope_parameters |= {"factor": 16.0, "original_max_position_embeddings": 64}
    fields = {**COMMON, **fields, "rope_parameters": rope_parameters, "tie_word_embeddings": tied, **(config or {})}
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, name)(**fields), attn_implementation="eager", experts_implementation="eager"
    )
    if mtp and architecture in ("qwen35", "qwen35moe", "deepseek2"):
        add_mtp(model, mtp_vocabulary)
    model.eval().requires_grad_(False)
    randomize(model, architecture, seed)
    write_gguf(model, architecture, path, **layout)
    return model


def logits(model, tokens):
    """[tokens, vocabulary]"""
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def draft_logits(model, tokens):
    """[tokens, vocabulary] by the MTP layer: row p has token p and the trunk's state before it, and predicts p + 1."""
    mtp, ids = model.mtp, torch.tensor([tokens])
    hidden = model.model(ids, use_cache=False).last_hidden_state
    before = torch.cat([torch.zeros_like(hidden[:, :1]), hidden[:, :-1]], dim=1)
    embedded = (mtp.embed_tokens or model.model.embed_tokens)(ids)
    joined = torch.cat([mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(before)], dim=-1)
    return (mtp.head or model.lm_head)(mtp(inputs_embeds=mtp.fc(joined), use_cache=False).last_hidden_state)[0]


def add_mtp(model, own_vocabulary):
    """transformers has no such layer, but a model of one attention block with its final norm is most of it."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types, config.first_k_dense_replace = 1, ["full_attention"], 0
    config.mlp_layer_types = ["sparse"]
    model.mtp = mtp = type(model.model)(config)
    mtp.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = copy.deepcopy(mtp.norm), copy.deepcopy(mtp.norm)
    mtp.head = copy.deepcopy(model.lm_head)
    if not own_vocabulary:
        mtp.embed_tokens = mtp.head = None


def randomize(model, architecture, seed):
    """Every weight matters to the output, and no activation grows or dies from layer to layer.

    A tensor depends only on the seed and its GGUF name: not on transformers' initial values, names or order.
    """
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        noise = torch.from_numpy(seeded.normal(tensor.shape, seed, gguf_name(name, model.config.num_hidden_layers)))
        if "norm" in name:
            adds_one = architecture.startswith("qwen35") and "linear_attn" not in name  # it scales by 1 + w
            tensor.copy_(0.2 * noise + (0 if adds_one else 1))
        elif name.endswith("A_log"):
            tensor.copy_(noise - 2)
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise)
        else:
            gain = 3 if name.endswith(("head.weight", "embed_tokens.weight")) else 1
            tensor.copy_(gain * noise / math.sqrt(tensor.shape[-1]))
