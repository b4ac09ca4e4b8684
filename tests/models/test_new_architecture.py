"""An architecture that is one new file, and whose layers differ in head size, window, RoPE and activation."""

import copy

import pytest
import transformers

from htserve import models as architectures
from tests.builders import models
from tests.builders.conversion import write_gguf
from tests.builders.seeded import prompt_of
from tests.driving import Driver
from tests.models.logprobs import KERNELS, TWINS, reply_error

WINDOW, LOCAL_DIM, LOCAL_BASE = 20, 64, 500.0
SOURCE = f"""
from msgspec.structs import replace

from htserve.specs import Block, FeedForward, ModelSpec, Sublayer, read_attention, read_local_rope


def read(gguf):
    full = replace(read_attention(gguf), qk_norm=True)
    rope = read_local_rope(gguf, {LOCAL_DIM}, {LOCAL_BASE})
    local = replace(full, head_dim={LOCAL_DIM}, scale={LOCAL_DIM}**-0.5, rope=rope, window={WINDOW})
    blocks = [
        Block(Sublayer(full, "attn_norm"), Sublayer(FeedForward(), "ffn_norm")),
        Block(Sublayer(local, "attn_norm"), Sublayer(FeedForward("geglu"), "ffn_norm")),
    ]
    return ModelSpec.of(gguf, lambda index: blocks[index % 2])
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """As if the file lay in htserve/models/."""
    (tmp_path / "two_kinds.py").write_text(SOURCE)
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    monkeypatch.setitem(architectures.ARCHITECTURES, "two-kinds", "two_kinds")


def build(path):
    """transformers' Qwen3, with every second layer taken from a differently configured one."""
    kinds = ["full_attention", "sliding_attention"] * 2
    fields = {"head_dim": 32, "use_sliding_window": True, "sliding_window": WINDOW, "layer_types": kinds}
    model = models.build("qwen3", path, config=fields)
    config = copy.deepcopy(model.config)
    config.head_dim, config.hidden_act = LOCAL_DIM, "gelu_pytorch_tanh"
    config.rope_parameters["rope_theta"] = LOCAL_BASE
    other = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").model

    def own_rope(layer, args, kwargs):
        return args, kwargs | {"position_embeddings": other.rotary_emb(args[0], kwargs["position_ids"])}

    for index in 1, 3:
        model.model.layers[index] = other.layers[index].eval().requires_grad_(False)
        other.layers[index].register_forward_pre_hook(own_rope, with_kwargs=True)
    models.randomize(model, "qwen3", seed=0)
    write_gguf(model, "two-kinds", path)
    return model


@pytest.mark.parametrize("on_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_matches_transformers(installed, tmp_path, gpu, on_kernels):
    model = build(tmp_path / "model.gguf")
    driver = Driver(tmp_path / "model.gguf", gpu if on_kernels else None, changes={"chunk_tokens": 50})
    prompt = prompt_of(90)
    reply = driver.generate(prompt, 4, temperature=1.0, top_logprobs=5)
    assert reply_error(model, prompt, reply) < (KERNELS if on_kernels else TWINS)
