"""Sparse models as users get them: through llama.cpp's converter and quantizer."""

import subprocess

import gguf
import pytest
import torch

from tests import llama_cpp
from tests.builders import conversion, models
from tests.builders.seeded import prompt_of
from tests.driving import Driver
from tests.models.logprobs import KERNELS, SERVED, TWINS, complete, completion_error, reply_error, serving_split
from tests.models.sparse import same_experts

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}  # enough for the types with blocks of 256
CASES = {
    "qwen3moe": {"architecture": "qwen3moe"},
    "qwen35moe": {"architecture": "qwen35moe"},
    "deepseek-v3": {"architecture": "deepseek2", "rope": "yarn", "mtp": False},
    "deepseek-v2-lite": {"architecture": "deepseek2", "rope": "yarn", "mtp": False, "lite": True},
}


def convert(folder, case):
    """A Q4_K_M file, and the transformers model with its weights rounded to the file's."""
    quantizer = llama_cpp.program("llama-quantize")
    model = models.build(path=folder / "unused.gguf", **case, config=WIDE)
    model.config.mtp_num_hidden_layers = 1
    exact, path = llama_cpp.convert(model, folder), folder / "q4_k_m.gguf"
    # llama.cpp knows the models with direct queries only by their number of layers.
    lite = ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"] if case.get("lite") else []
    subprocess.run([quantizer, *lite, exact, path, "Q4_K_M", "1"], check=True)

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights, places = conversion._flatten(model)
    for name, place in conversion._rearrange(places, model.config, case["architecture"], False, False).items():
        if tensors[name].tensor_type.name != "F32":
            rounded = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type)).float()
            assert (rounded - weights[place]).norm() < 0.1 * rounded.norm(), name
            weights[place] = rounded
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for name, tensor in tensors.items() if "_exps" in name}
    return path, model


@pytest.mark.parametrize("name", CASES)
def test_a_quantized_file_gives_the_models_logprobs(tmp_path, gpu, routers, name):
    path, model = convert(tmp_path, CASES[name])
    for device, prompt, n_tokens, tolerance in (None, prompt_of(140), 12, TWINS), (gpu, prompt_of(12), 6, KERNELS):
        reply = Driver(path, device).generate(prompt, n_tokens, temperature=1.0, top_logprobs=5)
        with same_experts(model, routers, tolerance):
            assert reply_error(model, prompt, reply) < tolerance
    with serving_split(path, "--rank-tp-ratio", "2,1,1", command=routers.command()) as server:
        completion = complete(server, prompt_of(140))
    with same_experts(model, routers, SERVED):
        assert completion_error(model, prompt_of(140), completion) < SERVED
