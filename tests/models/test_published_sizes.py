"""Files of the published sizes, with holes for their weights, plan as their configurations say that they should."""

import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from htserve.checkpoint import open_checkpoint
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.plan import Sharing
from tests import llama_cpp
from tests.builders.families import add_qwen_mtp

pytestmark = pytest.mark.slow

SYNTH = Path(__file__).parents[2] / "scripts/synth_gguf.py"
MIB = 1 << 20
# The converter works lazily, so a tensor that it does not write is never read.
HOLLOW = """
import gguf

def write_holes(self, progress=False):
    self.write_ti_data_to_file()
    (file,), (tensors,) = self.fout, self.tensors
    for name, info in tensors.items():
        file.seek(self.ggml_pad(file.tell(), self.data_alignment))
        info.tensor.tofile(file) if name.startswith("rope_") else file.seek(info.nbytes, 1)
    file.truncate(self.ggml_pad(file.tell(), self.data_alignment))

gguf.GGUFWriter.write_tensors_to_file = write_holes
"""
GEMMA3_27B = {"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "sliding_window": 1024}
GEMMA3_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
PHI4 = {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 17920, "vocab_size": 100_352}
PHI4 |= {"num_attention_heads": 40, "num_key_value_heads": 10, "max_position_embeddings": 16384}
# transformers' class, how the size differs from that class's defaults, its published billions of weights, and the KV
# values of a token in its layers of full attention.
CONVERTED = {
    "gemma-3-27b": ("Gemma3ForCausalLM", GEMMA3_27B, 27, 10 * 16 * 2 * 128),
    "muse-glimmer-30b": ("MuseGlimmerForConditionalGeneration", {}, 28, 13 * 2 * 2 * 128),  # without its tower
    "phi-4": ("Phi3ForCausalLM", PHI4, 14.7, 40 * 10 * 2 * 128),
    "glm-4.7-flash": ("Glm4MoeLiteForCausalLM", {}, 30, 47 * (512 + 64)),
    "glm-4.5-air": ("Glm4MoeForCausalLM", {"head_dim": 128, "attention_bias": True}, 106, 46 * 8 * 2 * 128),
    "qwen3-next-80b": ("Qwen3NextForCausalLM", {}, 81.3, 13 * 2 * 2 * 256),  # with its MTP layer
}
SYNTHETIC = {
    "gemma4-31b": (30.7, 10 * 4 * 2 * 512),
    "gemma4-26b-a4b": (25.2, 5 * 2 * 2 * 512),
    # Its last sliding layer with KV of its own lends that, and so keeps every token.
    "gemma4-e4b": (7.5, 4 * 2 * 2 * 512 + 2 * 2 * 256),
    "gpt-oss-20b": (20.9, 12 * 8 * 2 * 64),
    "gpt-oss-120b": (116.8, 18 * 8 * 2 * 64),
}
# What `llama-server -c 131072 -v` b9222 logs for Gemma 4 31B: the global layers, and its four requests' windows.
LLAMA_CPP_KV_MIB = 10_240 + 3_600


def save_hollow(model, folder):
    """A checkpoint of bf16 zeros."""
    tensors, header, n_bytes = revert_weight_conversion(model, dict(model.named_parameters()) | _biases(model)), {}, 0
    for name, tensor in tensors.items():
        start, n_bytes = n_bytes, n_bytes + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, n_bytes]}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + n_bytes)


def _biases(model):
    return {name: tensor for name, tensor in model.named_buffers() if name.endswith("bias")}


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    @functools.cache
    def written(shape):
        path = tmp_path_factory.mktemp(shape) / "model.gguf"
        subprocess.run([sys.executable, SYNTH, path, "--shape", shape, "--hollow"], check=True)
        return path

    return written


def assert_plans(path, billions, kv_values):
    checkpoint = open_checkpoint(path)
    plan = make_plan(checkpoint, parse_cards("H200:400000"), Options(context_length=16_384))
    tensors, (rank,) = checkpoint.tensors.values(), plan.ranks
    assert sum(math.prod(tensor.shape) for tensor in tensors) == pytest.approx(billions * 1e9, rel=0.02)
    assert 1 <= rank.layout.n_bytes / sum(tensor.n_bytes for tensor in tensors) < 1.08  # tiles are padded
    assert rank.page_bytes == 2 * kv_values * plan.page_tokens


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_size_plans(tmp_path, name):
    cls, changes, *expected = CONVERTED[name]
    cls = getattr(transformers, cls)
    with torch.device("meta"):
        model = cls._from_config(cls.config_class(**changes))
        if cls is transformers.Qwen3NextForCausalLM:  # the converter insists on it
            add_qwen_mtp(model)
    save_hollow(model, tmp_path / "hf")
    assert_plans(
        llama_cpp.convert_saved(tmp_path, model.config.get_text_config().vocab_size, "bf16", HOLLOW), *expected
    )


@pytest.mark.parametrize("shape", SYNTHETIC)
def test_a_synthetic_size_plans(synthetic, shape):
    assert_plans(synthetic(shape), *SYNTHETIC[shape])


def test_the_first_stage_makes_room_for_per_layer_embeddings_unless_that_would_move_a_snapshot(synthetic):
    checkpoint, options = open_checkpoint(synthetic("gemma4-e4b")), Options(context_length=32_768)
    cards = parse_cards("RTX 3090:4500@1,RTX 3060:6000@1")  # over such links, stages are faster if they fit
    fresh = make_plan(checkpoint, cards, options)
    assert fresh.pipeline_parallel and not fresh.offloads
    for revision in 2, 3:
        parked = Sharing(tuple(card.uuid for card in cards), (9, 16), False, None, revision=revision)
        assert make_plan(checkpoint, cards, options, [parked]).sharing == parked


def test_layers_that_share_kv_plan_on_cards_that_are_partly_taken(synthetic):
    plan = make_plan(open_checkpoint(synthetic("gemma4-e4b")), parse_cards("RTX 3060:4500,RTX 3060:4500"), Options())
    assert plan.context_length >= 16_384


def test_gemma_4_takes_no_more_kv_than_in_llama_cpp(synthetic):
    options = Options(context_length=131_072, max_total_tokens=131_072)
    plan = make_plan(open_checkpoint(synthetic("gemma4-31b")), parse_cards("H100"), options)
    (rank,) = plan.ranks
    assert plan.max_running == 4 and rank.budget.kv + plan.n_slots * rank.slot_bytes <= LLAMA_CPP_KV_MIB * MIB
