"""FP8 and NVFP4 checkpoints as NVIDIA's Model Optimizer saves them, through llama.cpp's converter."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from htserve.checkpoint import open_checkpoint
from tests import llama_cpp
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.driving import ON_CPU, Driver
from tests.models.logprobs import KERNELS, TWINS, reply_error
from tests.models.sparse import same_experts
from tests.threads import generate_split

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
INT8 = 0.2  # how far a logprob may be off where the CPU's kernels quantize their input


def fp8(weight):
    """The checkpoint's tensors by their suffixes, and the weights that they stand for."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def nvfp4(weight):
    scale, blocks = weight.abs().max() / (6 * 448), weight.unflatten(1, (-1, 16))
    block_scales = (blocks.abs().amax(2) / (6 * scale)).to(FP8)
    steps = block_scales.float()[..., None] * scale
    codes = ((blocks / steps)[..., None] - FP4).abs().argmin(-1)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    return {"weight": packed, "weight_scale": block_scales, "weight_scale_2": scale}, (FP4[codes] * steps).flatten(1)


def convert(folder, quantize):
    """A sparse model that holds the rounded weights, and the converter's file."""
    llama_cpp.program("convert_hf_to_gguf.py")
    config = {"num_hidden_layers": 2}
    models.build("qwen3moe", folder / "unused.gguf", config=config).half().save_pretrained(folder / "hf")
    file, settings = folder / "hf/model.safetensors", folder / "hf/config.json"
    rounded = {name: tensor.float() for name, tensor in load_file(file).items()}
    stored = {name: tensor.half() for name, tensor in rounded.items()}
    for index, name in enumerate(name for name in rounded if re.search(r"_proj\.weight", name)):
        tensors, rounded[name] = quantize(rounded[name] * (1 + index % 3) / 2)  # so that no two scales are alike
        stored |= {name.removesuffix("weight") + key: value for key, value in tensors.items()}
        stored[name.replace("weight", "input_scale")] = torch.tensor(0.25)
    save_file(rounded, file)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", **options).requires_grad_(False)
    file.unlink()  # the model may still map it
    save_file(stored, file)
    quantization = {"quant_method": "modelopt", "quant_algo": quantize.__name__.upper()}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"quantization_config": quantization}))
    return model, llama_cpp.convert_saved(folder, model.config.vocab_size, "auto")


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "type"), [(fp8, "F8_E4M3"), (nvfp4, "NVFP4")])
def test_a_file_with_scales_gives_the_models_logprobs(tmp_path, gpu, routers, quantize, type):
    (model, path), prompt = convert(tmp_path, quantize), prompt_of(20)
    tensors, sampling = open_checkpoint(path).tensors, {"temperature": 1.0, "top_logprobs": 5, "seed": 1}
    for name, n_scales in ("blk.0.attn_output.weight", 1), ("blk.1.ffn_down_exps.weight", 8):
        assert (tensors[name].type, tensors[name].scale.shape) == (type, (n_scales,))
    for generate, tolerance in (
        (lambda: generate_split(path, prompt, 3, sampling, rank_tp_ratio=(2, 1)), TWINS),
        (lambda: Driver(path, gpu).generate(prompt, 3, **sampling), KERNELS),
        (lambda: Driver(path, **ON_CPU).generate(prompt, 3, **sampling), INT8 if type == "NVFP4" else TWINS),
    ):
        reply = generate()
        with same_experts(model, routers, tolerance):
            assert reply_error(model, prompt, reply) < tolerance
