"""Random drafters as llama.cpp's converter lays them out, for a target from `synthetic.build_quick`."""

import math

import numpy as np

from tests.builders import seeded
from tests.builders import writer as gguf_writer

N_EMBD, N_VOCAB, FFN, N_HEADS, N_KV_HEADS, HEAD_DIM, RANK = 128, 320, 96, 6, 3, 32, 32
N_REDUCED = 200  # tokens in a head that has a `d2t`
GEMMA = {"hidden_activation": "gelu", "embedding_scale": 0.5, "attention.sliding_window": 12}

# The keys and the optional tensors of each.
CASES = {
    "eagle3": ("eagle3", {}, "d2t"),
    "eagle3-normed": ("eagle3", {"norm_before_residual": True, "norm_before_fc": True}, "token_embd"),
    "dflash": ("dflash", {}, ""),
    "dflash-gemma": ("dflash", GEMMA | {"attention.sliding_window_pattern": [True, False]}, "output gemma"),
    "dspark": ("dflash", {}, "markov confidence"),
    "dspark-reduced": ("dflash", {"sample_from_anchor": False, "attention.causal": True}, "markov d2t"),
    "dflash2": (
        "dflash",
        {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 8, "logit_scale": 0.5},
        "selector",
    ),
}


def build_drafter(path, case, quant="F32", n_vocab=N_VOCAB, **keys):
    architecture, own_keys, extras = CASES[case]
    is_eagle, extras = architecture == "eagle3", extras.split()
    keys = {
        "block_count": 1 if is_eagle else 2,
        "context_length": 8192,
        "embedding_length": N_EMBD,
        "feed_forward_length": FFN,
        "attention.head_count": N_HEADS,
        "attention.head_count_kv": N_KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500.0,
        "target_layers": [2, 0, 3] if is_eagle else [1, 3],
        **({"target_hidden_size": N_EMBD} if is_eagle else {"block_size": 16}),
        **own_keys,
        **keys,
    }
    writer = gguf_writer.start(path, architecture, keys, n_vocab, metadata={"tokenizer.ggml.mask_token_id": 7})
    for name, shape in _shapes(is_eagle, keys, extras, n_vocab).items():
        values = seeded.normal(shape, case, name) / math.sqrt(shape[-1]) * (3 if name in SHARPER else 1)
        if name.endswith(("norm.weight", "norm_2.weight", "scale.weight", "conv_base")):
            values = 1 + 0.2 * seeded.normal(shape, case, name)
        is_matrix = len(shape) == 2 and min(shape) > 1
        gguf_writer.add_tensor(writer, name, values + 4 * (name == "conf_proj.bias"), quant if is_matrix else "F32")
    if "d2t" in extras:
        writer.add_tensor(
            "d2t", np.argsort(seeded.normal((n_vocab,), case), kind="stable")[:N_REDUCED].astype(np.int64)
        )
    gguf_writer.finish(writer)
    return path


SHARPER = {"output.weight", "markov_w1.weight", "markov_w2.weight", "selector_predecessor.weight"}


def _shapes(is_eagle, keys, extras, n_vocab):
    n_tapped, n_inputs = len(keys["target_layers"]) * N_EMBD, (1 + is_eagle) * N_EMBD
    queries, kv, n_rows = N_HEADS * HEAD_DIM, N_KV_HEADS * HEAD_DIM, N_REDUCED if "d2t" in extras else n_vocab
    top = {"fc": (N_EMBD, n_tapped), "output_norm": (N_EMBD,)}
    block = {"attn_norm": (N_EMBD,), "attn_q": (queries, n_inputs), "attn_k": (kv, n_inputs), "attn_v": (kv, n_inputs)}
    block |= {"attn_output": (N_EMBD, queries), "ffn_norm": (N_EMBD,), "ffn_down": (N_EMBD, FFN)}
    block |= {"ffn_gate": (FFN, N_EMBD), "ffn_up": (FFN, N_EMBD)}
    if is_eagle:
        top |= {"enc.output_norm": (n_tapped,)} if keys.get("norm_before_fc") else {}
        block |= {"attn_norm_2": (N_EMBD,)}
    else:
        top |= {"enc.output_norm": (N_EMBD,)}
        block |= {"attn_q_norm": (HEAD_DIM,), "attn_k_norm": (HEAD_DIM,)}
    if "gemma" in extras:
        del block["attn_v"]
        block |= {"post_attention_norm": (N_EMBD,), "post_ffw_norm": (N_EMBD,), "layer_output_scale": (1,)}
        block |= {"attn_sinks": (N_HEADS,)}
    if "selector" in extras:
        n_taps = keys["conv_kernel_size"]
        for sublayer in "attn", "ffn":
            block[f"{sublayer}_conv_base"] = (2, n_taps, N_EMBD)
            block[f"{sublayer}_conv_proj"] = (2 * n_taps * N_EMBD // keys["conv_group_size"], N_EMBD)
    optional = {
        "d2t": {"output": (n_rows, N_EMBD)},
        "output": {"output": (n_rows, N_EMBD)},
        "token_embd": {"token_embd": (n_vocab, N_EMBD)},
        "markov": {"markov_w1": (n_vocab, RANK), "markov_w2": (n_rows, RANK)},
        "confidence": {"conf_proj": (1, N_EMBD + RANK), "conf_proj.bias": (1,)},
        "selector": {"selector_hidden": (RANK, N_EMBD)}
        | dict.fromkeys(("selector_predecessor", "selector_successor"), (n_vocab, RANK)),
    }
    for extra in extras:
        top |= optional.get(extra, {})
    shapes = top | {f"blk.{i}.{name}": shape for i in range(keys["block_count"]) for name, shape in block.items()}
    return {name + ".weight" * (not name.endswith(("bias", "base"))): shape for name, shape in shapes.items()}
