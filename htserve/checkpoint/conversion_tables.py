"""What a safetensors model's config.json and tensor names are in GGUF's terms, by its model_type."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]
Fields = dict[str, Any]

SHAPE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
ENCODERS, SEEING = ("bert", "xlm-roberta"), ("idefics3", "smolvlm")
PROCESSOR = "image_processor"  # among a config's fields, those of the model's preprocessor
SMOLVLM_TOWER = r"model\.(vision_model|connector)\."
SMOLVLM_TEXT = {"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6}
SMOLVLM_VISION: Fields = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
SMOLVLM_VISION |= {"num_attention_heads": 16, "layer_norm_eps": 1e-6}
DECODER_RENAMES = {r".*rotary_emb\.inv_freq": "", r"^(?=embed_tokens|layers|norm)": "model."}
BERT_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"^(cls\..*|lm_head\..*|embeddings\.position_ids)": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
CLASSIFIER_RENAMES = {r"^classifier\.(?=weight|bias)": "classifier.out_proj.", r"^pooler\.": "classifier."}


class Description(msgspec.Struct):
    architecture: str
    n_vocab: int
    keys: Fields  # under the architecture's name
    renames: dict[str, str]  # patterns, applied in order before the gguf package's own table; an empty name is dropped
    extras: dict[str, NDArray[np.float32]] = {}
    interleaved_head: int = 0  # its size, if GGUF's rotated pairs are neighbouring rows, and not half a head apart
    first_position: int = 0  # the row of the position table that a text's first token has
    tower: "Description | None" = None  # of its mmproj file


class _Shape(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count

    def shape_keys(self) -> Fields:
        return {key: getattr(self, field) for key, field in SHAPE_KEYS.items()}


class _Decoder(_Shape):
    model_type: str
    rms_norm_eps: float
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    rope_theta: float = 10_000.0
    rope_scaling: Fields | None = None
    rope_parameters: Fields | None = None  # since transformers 5, in place of the two above


class _Bert(_Shape):
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    pad_token_id: int | None = None


def classifies(fields: Fields) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in fields.get("architectures") or ())


def _decoder(fields: Fields) -> Description:
    config = msgspec.convert(fields, _Decoder)
    if config.hidden_act != "silu":
        raise ValueError(f"its activation is {config.hidden_act!r}")
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    slides = config.use_sliding_window or config.model_type == "mistral"
    keys = config.shape_keys() | {
        "attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if slides else None,
    }
    rope = {"rope_theta": config.rope_theta, **(config.rope_parameters or config.rope_scaling or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    keys |= _rope_keys(kind, rope, config.max_position_embeddings)
    extras = {"rope_freqs.weight": _llama3_divisors(rope, head_size)} if kind == "llama3" else {}
    is_llama = config.model_type in ("llama", "mistral")
    architecture = "llama" if is_llama else config.model_type
    return Description(architecture, config.vocab_size, keys, DECODER_RENAMES, extras, head_size * is_llama)


def _rope_keys(kind: str, settings: Fields, n_positions: int) -> Fields:
    plain = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind not in ("default", "llama3", "linear", "yarn") or (kind != "llama3" and set(settings) - plain):
        raise ValueError(f"its RoPE is {settings}")
    keys: Fields = {"rope.freq_base": float(settings["rope_theta"])}
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = kind, float(settings["factor"])
        keys["rope.scaling.original_context_length"] = settings.get("original_max_position_embeddings", n_positions)
    return keys


def _llama3_divisors(settings: Fields, head_size: int) -> NDArray[np.float32]:
    """Pairs that turn often within the original context keep their frequency, and slow ones are stretched in full."""
    frequencies = settings["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    n_turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.interp(n_turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / settings["factor"]), np.float32)


def _bert(fields: Fields) -> Description:
    """A cross-encoder keeps its pooler, which an embedding model has too but never uses."""
    config = msgspec.convert(fields, _Bert)
    if (config.hidden_act, config.position_embedding_type) != ("gelu", "absolute"):
        raise ValueError(f"its activation is {config.hidden_act!r}, and its positions {config.position_embedding_type}")
    keys = config.shape_keys() | {"attention.layer_norm_epsilon": config.layer_norm_eps, "attention.causal": False}
    first_position = 0 if fields["model_type"] == "bert" else (config.pad_token_id or 0) + 1  # RoBERTa's follow it
    keys["context_length"] -= first_position
    keys["pooling_type"] = gguf.PoolingType.RANK.value if classifies(fields) else None
    renames = BERT_RENAMES | (CLASSIFIER_RENAMES if classifies(fields) else {r"^pooler\..*": ""})
    return Description("bert", config.vocab_size, keys, renames, first_position=first_position)


def _smolvlm(fields: Fields) -> Description:
    """Its config leaves out what transformers has a default for."""
    text, vision = _decoder(SMOLVLM_TEXT | fields["text_config"]), SMOLVLM_VISION | fields["vision_config"]
    pixels = fields[PROCESSOR]
    keys = {f"vision.{key}": vision[field] for key, field in SHAPE_KEYS.items() if key != "context_length"}
    keys |= {f"vision.{key}": vision[key] for key in ("image_size", "patch_size")}
    keys |= {f"vision.{key}": [float(value) for value in pixels[key]] for key in ("image_mean", "image_std")}
    keys |= {
        "projector_type": "idefics3",
        "vision.projection_dim": text.keys["embedding_length"],
        "vision.attention.layer_norm_epsilon": float(vision["layer_norm_eps"]),
        "vision.projector.scale_factor": fields.get("scale_factor", 2),
        "vision.preproc_image_size": pixels["size"]["longest_edge"],
    }
    text.renames = {SMOLVLM_TOWER + ".*": "", r"^model\.text_model\.": "model."} | text.renames
    text.tower = Description("clip", 0, keys, {f"^(?!{SMOLVLM_TOWER}).*": ""})
    return text


FAMILIES: dict[str, Callable[[Fields], Description]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _decoder),
    **dict.fromkeys(ENCODERS, _bert),
    **dict.fromkeys(SEEING, _smolvlm),
}


def describe(fields: Fields) -> Description:
    """Raises ValueError for a model that htserve cannot convert."""
    if fields["model_type"] not in FAMILIES:
        raise ValueError(f"it is a {fields['model_type']!r} model, and htserve converts {', '.join(FAMILIES)}")
    if fields.get("quantization_config"):
        raise ValueError("it is already quantized")
    return FAMILIES[fields["model_type"]](fields)
