"""Small seeded vision models, each with its GGUF files and what transformers makes of a prompt with images."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests import llama_cpp
from tests.builders import families, models, pooled, seeded
from tests.builders.writer import TEMPLATE, tokenizer_keys

N_VOCAB = 640
PAD = N_VOCAB - 6  # the two markers around an image follow it
NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
UNCHANGED = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
GEMMA4_TEXT = {"vocab_size": N_VOCAB, "vocab_size_per_layer_input": N_VOCAB, "pad_token_id": PAD, "sliding_window": 96}
GEMMA4_MARKERS = ["<pad>", "<|image>", "<image|>"]
SIGLIP = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


@dataclass
class Seeing:
    path: Path
    model: torch.nn.Module
    processor: object
    pad: int  # the GGUF file's, where transformers has its image token

    def logprobs(self, tokens, images):
        """[tokens, vocabulary]"""
        ids = torch.tensor([tokens])
        is_image = ids == self.pad
        inputs = dict(self.processor([images], return_tensors="pt"))
        match self.model.config.model_type:
            case "gemma3":
                inputs = {"pixel_values": inputs["pixel_values"], "token_type_ids": is_image.int()}
            case "gemma4" | "gemma4_unified":
                del inputs["num_soft_tokens_per_image"]
                inputs["mm_token_type_ids"] = is_image.int()
            case kind if kind.startswith("qwen"):
                inputs["mm_token_type_ids"] = is_image.int()
        return self.model(input_ids=ids, **inputs, use_cache=False).logits[0].log_softmax(-1)


def smolvlm(folder):
    """Safetensors, which htserve converts itself."""
    tokenizer = pooled.byte_level()
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *places])
    pad = tokenizer.token_to_id("<image>")
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **pooled.DECODER, "max_position_embeddings": 1024, "pad_token_id": None},
        vision_config={**SIGLIP, "intermediate_size": 64, "image_size": 48, "patch_size": 8},
        image_token_id=pad,
        pad_token_id=None,
    )
    saved = pooled.Saved(folder, transformers.Idefics3ForConditionalGeneration(config), tokenizer)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}, **NORMALIZED}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    return Seeing(saved.path, saved.model, transformers.Idefics3ImageProcessorPil(**sizes), pad)


def qwen(folder, kind):
    """Qwen3.5 has recurrent layers and turns a part of each head. Qwen3-VL has a deepstack."""
    is_hybrid = kind.startswith("Qwen3_5")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    rope |= (
        {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]} if is_hybrid else {"mrope_section": [12, 10, 10]}
    )
    text = models.COMMON | (models.HYBRID if is_hybrid else {"head_dim": 64})
    text |= families.QWEN_NEXT if kind.endswith("Moe") else {}
    tower = {"hidden_size": 96, "intermediate_size": 80, "depth": 3, "num_heads": 4, "patch_size": 4}
    tower |= {"out_hidden_size": 128, "num_position_embeddings": 36}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text | {"vocab_size": N_VOCAB, "rope_parameters": rope},
        vision_config=tower | {"deepstack_visual_indexes": [] if is_hybrid else [0, 1]},
        image_token_id=PAD,
        vision_start_token_id=PAD + 1,
        vision_end_token_id=PAD + 2,
    )
    size = {"shortest_edge": 64 * 8**2, "longest_edge": 2048 * 8**2}
    processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **NORMALIZED)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    markers = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    return _converted(folder, model, processor, markers, ["--no-mtp"] * is_hybrid)


def gemma3(folder):
    text = models.COMMON | {"vocab_size": N_VOCAB, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 64}
    config = transformers.Gemma3Config(
        text_config=text | {"num_hidden_layers": 6},
        vision_config={**SIGLIP, "image_size": 48, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=36,
        image_token_index=PAD,
    )
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, **NORMALIZED)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained = functools.partial(_save_as_published, model)
    return _converted(folder, model, processor, ["<pad>", "<start_of_image>", "<end_of_image>"], image_seq_length=36)


def _save_as_published(gemma, folder):
    """transformers has since dropped a level from the tower's names, which the converter expects."""
    type(gemma).save_pretrained(gemma, folder)
    tensors = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): it for name, it in tensors.items()}
    safetensors.torch.save_file(renamed, file)


def gemma4(folder, is_small):
    """The small sizes clip their tower's products and read an image causally. The others standardize its result."""
    text = models.COMMON | families.GEMMA4 | (families.GEMMA4_SMALL if is_small else {}) | GEMMA4_TEXT
    text["use_bidirectional_attention"] = None if is_small else "vision"
    tower = SIGLIP | {
        "num_hidden_layers": 1,
        "num_key_value_heads": 4,
        "head_dim": 24,
        "patch_size": 2,
        "position_embedding_size": 840,
    }
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=tower | {"use_clipped_linears": is_small, "standardize": not is_small},
        image_token_id=PAD,
    )
    model = transformers.Gemma4ForConditionalGeneration(config)
    return _converted(folder, model, transformers.Gemma4ImageProcessorPil(patch_size=2), GEMMA4_MARKERS, **UNCHANGED)


def gemma4_unified(folder):
    """Its processor needs torchvision, and cuts as Gemma 4's would with a patch for each token."""
    text = models.COMMON | families.GEMMA4 | GEMMA4_TEXT | {"layer_types": [families.LOCAL] * 3 + [families.GLOBAL]}
    text["sliding_window"] = 288  # wider than an image, as the real one is
    del text["hidden_size_per_layer_input"]
    tower = {"patch_size": 2, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 280}
    config = transformers.Gemma4UnifiedConfig(
        text_config=text, vision_config=tower, audio_config={}, image_token_id=PAD
    )
    model = transformers.Gemma4UnifiedForConditionalGeneration(config)
    processor = transformers.Gemma4ImageProcessorPil(patch_size=6, pooling_kernel_size=1)
    return _converted(folder, model, processor, GEMMA4_MARKERS, **UNCHANGED)


def _converted(folder, model, processor, markers, flags=(), **settings):
    """By llama.cpp's converter."""
    model.set_attn_implementation("eager")
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        tensor.copy_(_seeded(name, tensor, scales_scores=model.config.model_type.startswith("gemma4")))
    keys = tokenizer_keys(N_VOCAB)
    keys["tokenizer.ggml.tokens"][-6:-3], keys["tokenizer.ggml.token_type"][-6:-3] = markers, [3] * 3
    path = llama_cpp.convert(model, folder, keys=keys, flags=flags)
    llama_cpp.convert_tower(folder, NORMALIZED | settings)
    return Seeing(path, model, processor, PAD)


def _seeded(name, initial, scales_scores):
    if name.endswith(("_min", "_max")):
        return torch.tensor(-1.5 if name.endswith("_min") else 2.0)
    noise = torch.from_numpy(seeded.normal(initial.shape, 0, name))
    if initial.ndim > 1:
        return noise / (initial.shape[-1] if "pos" in name else initial[0].numel()) ** 0.5
    if name.endswith("A_log"):
        return 0.2 * noise - 2
    # A norm starts as 1 if it scales by w, and as 0 if by 1 + w.
    values = 0.2 * noise + float(name.endswith("std_scale") or (initial[0] == 1 and "bias" not in name))
    return values * len(values) ** -0.5 if scales_scores and "k_norm" in name else values
