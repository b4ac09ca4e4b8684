import random

import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.errors import UserError
from htserve.models import read_model
from htserve.planning import Options, make_plan, parse_cards
from htserve.specs import Experts, Header
from tests.builders import writer as gguf_writer
from tests.builders.models import CASES, build
from tests.builders.synthetic import Shape, build_header


def last_block(checkpoint):
    spec = read_model(Header(checkpoint))
    return spec.blocks[spec.n_layers - 1]


@pytest.mark.parametrize("name", CASES)
def test_rope_and_scale_match_transformers(case, name):
    checkpoint, model = case(name)
    attention, rotary = last_block(checkpoint).mixer.operator, model.model.rotary_emb
    assert attention.rope.frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=1e-5)
    assert attention.rope.magnitude == pytest.approx(rotary.attention_scaling)
    assert attention.scale == pytest.approx(model.model.layers[-1].self_attn.scaling)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"beta_fast": 8, "beta_slow": 2}, {"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}),
        ({"truncate": False}, {"yarn_truncate": False}),
        ({"attention_factor": 1.0}, {"yarn_attn_factor": 1.0}),
    ],
)
def test_yarn_settings_match_transformers(tmp_path, settings, keys):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256, **settings}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    rotary = build("llama", tmp_path / "m.gguf", config={"rope_parameters": rope}, metadata=metadata).model.rotary_emb
    ours = last_block(open_checkpoint(tmp_path / "m.gguf")).mixer.operator.rope
    assert ours.frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=1e-5)
    assert ours.magnitude == pytest.approx(rotary.attention_scaling)


def test_routers_follow_their_metadata(case):
    deepseek = {"score_bias": True, "shared": "plain"}
    assert last_block(case("qwen3moe")[0]).ffn.operator == Experts(8, 3, "softmax", normalize=True)
    assert last_block(case("deepseek-v2-lite")[0]).ffn.operator == Experts(
        16, 3, "softmax", normalize=False, **deepseek
    )
    assert last_block(case("deepseek-v3")[0]).ffn.operator == Experts(16, 3, "sigmoid", True, 2.5, 4, 2, **deepseek)


def test_a_router_with_a_score_bias_is_sigmoid_when_the_file_does_not_say(tmp_path):
    build("deepseek2", tmp_path / "m.gguf", metadata={"deepseek2.expert_gating_func": None})
    assert last_block(open_checkpoint(tmp_path / "m.gguf")).ffn.operator.scoring == "sigmoid"


def plan_with(tmp_path, keys, options=None, **shape):
    metadata = {key if key.startswith(("general", "prism")) else f"qwen35.{key}": keys[key] for key in keys}
    path = build_header(tmp_path / "m.gguf", Shape(**shape), "Q8_0", metadata=metadata)
    return make_plan(open_checkpoint(path), [], options or Options())


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"general.architecture": "rwkv7"}, r"'rwkv7'.*llama, .*qwen2"),
        ({"rope.scaling.type": "longrope"}, "RoPE scaling 'longrope'"),
        ({"final_logit_softcapping": 30.0}, "soft-capped logits"),
        ({"attention.causal": False}, "bidirectional"),
        ({"attention.rope_pattern": [True, False]}, "without RoPE"),
        ({"hidden_activation": "gelu"}, "another activation"),
        ({"attention.temperature_scale": 0.1}, "temperature scaling"),
        ({"rope.section_order": "zyxt"}, "reordered RoPE sections"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"expert_count": 8}, "experts"),
        ({"attention.key_length": 80, "attention.value_length": 80}, "heads of size 80"),
        ({"attention.value_length": 64}, "different sizes"),
        ({"ssm.state_size": 256}, "heads of size 256"),
        ({"embedding_length": 100}, "width of 100"),
        ({"embedding_length": 256}, r"token_embd.weight is \[1024, 128\]"),
        ({"block_count": 4_000_000_000}, "block_count is 4,000,000,000"),
        ({"block_count": 9}, "lacks the tensor blk.4"),
        ({"block_count": 3}, "the tensor 'blk.3"),
        ({"attention.head_count": [8, 4, 8, 8]}, "layers that differ in qwen35.attention.head_count"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, "is nan"),
        ({"context_length": None}, "context_length is missing"),
    ],
)
def test_variants_and_absurdities_are_refused_by_name(tmp_path, keys, complaint):
    with pytest.raises(UserError, match=complaint):
        plan_with(tmp_path, keys)


def test_a_tensor_that_the_layers_would_ignore_is_refused(tmp_path, monkeypatch):
    finish = gguf_writer.finish

    def with_bias(writer):
        gguf_writer.add_tensor(writer, "blk.1.ffn_down.bias", np.ones(128))
        finish(writer)

    monkeypatch.setattr(gguf_writer, "finish", with_bias)
    build("llama", tmp_path / "m.gguf")
    with pytest.raises(UserError, match=r"blk\.1\.ffn_down\.bias"):
        make_plan(open_checkpoint(tmp_path / "m.gguf"), [], Options())


def test_a_sliding_window_caps_the_context(tmp_path):
    assert plan_with(tmp_path, {"attention.sliding_window": 2000}).context_length == 2000
    with pytest.raises(UserError, match="at most 2,000"):
        plan_with(tmp_path, {"attention.sliding_window": 2000}, Options(context_length=2001))


def test_a_file_that_counts_an_mtp_layer_but_lacks_it_has_none(tmp_path):
    assert plan_with(tmp_path, {"block_count": 5, "nextn_predict_layers": 1}, mtp=False).drafter == "none"


def test_a_sidecar_gives_the_mtp_layer_but_is_no_model(case):
    checkpoint, _ = case("qwen35-sidecar")
    assert make_plan(checkpoint, [], Options()).drafter == "mtp"
    with pytest.raises(UserError, match="only an MTP layer"):
        make_plan(open_checkpoint(checkpoint.files[1]), [], Options())


@pytest.mark.parametrize("name", ["llama-yarn", "qwen35moe", "deepseek-v3"])
def test_any_value_of_any_hyperparameter_gives_a_plan_or_a_refusal(case, tmp_path, name):
    source = case(name)[0]
    data, rng, path, n_refused = source.files[0].read_bytes(), random.Random(0), tmp_path / "m.gguf", 0
    keys = [key for key in source.metadata if key.startswith(CASES[name]["architecture"])]
    path.write_bytes(data)
    with path.open("r+b", buffering=0) as file:
        for key in keys:
            offset = data.index(key.encode()) + len(key) + 4
            for value in [0, 1, 3, 64, 0x7F7FFFFF, 0x7FC00000, 0xFFFFFFFF, rng.getrandbits(32)]:
                file.seek(offset)
                file.write(value.to_bytes(4, "little"))
                try:
                    plan = make_plan(open_checkpoint(path), parse_cards("RTX 3090"), Options())
                except UserError:
                    n_refused += 1
                else:
                    mixers = [block.mixer.operator for block in plan.target.blocks.values()]
                    assert all(np.isfinite(it.rope.frequencies).all() for it in mixers if hasattr(it, "rope"))
            file.seek(offset)
            file.write(data[offset : offset + 4])
    assert n_refused > len(keys)
