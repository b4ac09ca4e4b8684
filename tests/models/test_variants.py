"""Other ways in which files hold the same model."""

import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.errors import UserError
from htserve.server.settings import SamplingFields, Settings, recommended_sampling
from tests.builders import conversion, models, writer
from tests.builders.seeded import prompt_of
from tests.driving import Driver, plan_for
from tests.models.logprobs import TWINS, reply_error
from tests.models.sparse import same_experts

PROMPT = prompt_of(20)


@pytest.fixture
def add_tensors(monkeypatch):
    """To the files that are built from then on."""

    def add(shapes, finish=writer.finish):
        def with_more(file):
            for name, shape in shapes.items():
                writer.add_tensor(file, name, np.ones(shape))
            finish(file)

        monkeypatch.setattr(writer, "finish", with_more)

    return add


def assert_runs(path, model, routers):
    reply = Driver(path).generate(PROMPT, 3, temperature=1.0, top_logprobs=5)
    with same_experts(model, routers, TWINS):
        assert reply_error(model, PROMPT, reply) < TWINS


def test_head_counts_may_be_lists_and_attn_kv_b_spare(tmp_path, routers, add_tensors):
    add_tensors({f"blk.{index}.attn_kv_b.weight": (8 * 96, 128) for index in range(4)})
    keys = {"deepseek2.attention.head_count": [8] * 4, "deepseek2.attention.head_count_kv": [1] * 4}
    assert_runs(tmp_path / "m.gguf", models.build("deepseek2", tmp_path / "m.gguf", mtp=False, metadata=keys), routers)


@pytest.mark.parametrize("reordered", [True, False])
def test_ollamas_qwen_loads(tmp_path, routers, add_tensors, monkeypatch, reordered):
    monkeypatch.setitem(conversion.NAMES, "linear_attn.dt_bias", "ssm_dt")
    if not reordered:
        monkeypatch.setattr(
            conversion, "_reorder_value_heads", lambda name, it, _: it.squeeze(1) if it.ndim > 2 else it
        )
    add_tensors(dict.fromkeys(["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"], (32, 32)))
    keys = {"attention.head_count_kv": [0, 0, 0, 4], "rope.dimension_sections": [3, 3, 2], "vision.block_count": 1}
    keys |= {"ssm.v_head_reordered": reordered, "attention.recurrent_layers": None}
    metadata = {f"qwen35.{key}": value for key, value in keys.items()}
    assert_runs(tmp_path / "m.gguf", models.build("qwen35", tmp_path / "m.gguf", mtp=False, metadata=metadata), routers)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor"),
    [
        ("gptoss", {}, "token_embd.weight"),
        ("gemma3", {"rope.global.freq_base": 1e6}, "token_embd.weight"),
        ("gemma4", {}, "v.patch_embd.weight"),
    ],
)
def test_ollamas_other_layouts_are_named(tmp_path, architecture, keys, tensor):
    file = writer.start(tmp_path / "m.gguf", architecture, keys, 300)
    writer.add_tensor(file, tensor, np.ones((300, 32)))
    writer.finish(file)
    with pytest.raises(UserError, match=f"Ollama's own conversion of a {architecture} model"):
        plan_for(tmp_path / "m.gguf")


def test_a_files_suppressed_tokens_are_not_said_unless_a_request_asks(tmp_path):
    def said(suppressed, bias):
        path = tmp_path / f"{len(suppressed)}-{len(bias)}.gguf"
        models.build("llama", path, metadata={"tokenizer.ggml.suppress_tokens": [*suppressed, -1, 600]})
        defaults = recommended_sampling(open_checkpoint(path).metadata)
        (sampling,) = Settings(SamplingFields(logit_bias=bias)).samplings(defaults, 600)
        return Driver(path).generate(PROMPT, 1, logit_bias=sampling.logit_bias).tokens[0]

    likeliest = said([], {})
    assert said([likeliest], {0: 0.0, 1: 0.0}) != likeliest == said([likeliest], {likeliest: 0.0})
