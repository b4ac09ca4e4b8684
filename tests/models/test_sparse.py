"""The mixture-of-experts architectures on one rank, against transformers and against themselves."""

import pytest

from htserve.errors import UserError
from tests.builders import models
from tests.driving import Driver, plan_for
from tests.models.sparse import KERNELS, REAL_LATENT, TWINS, assert_reply_matches, prompt_of

SPARSE = [name for name, case in models.CASES.items() if case["architecture"].endswith(("moe", "deepseek2"))]


@pytest.mark.parametrize("name", SPARSE)
def test_twins_match_transformers(tmp_path, name):
    """Through chunked prefill and decoding, and again after a prefix hit."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver, prompt = Driver(tmp_path / "model.gguf", changes={"chunk_tokens": 50}), prompt_of(135)
    reply = driver.generate(prompt, 12, temperature=1.0, top_logprobs=5)
    assert_reply_matches(model, prompt, reply, TWINS)
    next_turn = [*prompt, *reply.tokens, 300, 301]
    reply = driver.generate(next_turn, 12, temperature=1.0, top_logprobs=5)
    assert reply.n_cached >= 128
    assert_reply_matches(model, next_turn, reply, TWINS)


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "deepseek-v3", "deepseek-v2-lite"])
def test_kernels_match_transformers(tmp_path, gpu, name):
    """The long prompt's activations are row-major, and the short ones share a pass of tiled ones."""
    config = {"num_hidden_layers": 2} if name != "qwen35moe" else {}
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name], config=config)
    driver = Driver(tmp_path / "model.gguf", gpu, changes={"chunk_tokens": 140})
    prompts = {
        driver.submit(prompt, 3, temperature=1.0, top_logprobs=5): prompt for prompt in map(prompt_of, (150, 1, 21))
    }
    for id, reply in driver.finish().items():
        assert_reply_matches(model, prompts[id], reply, KERNELS)


def test_near_ties_excuse_no_other_difference(tmp_path):
    """The file weighs its experts 2% more than the model does."""
    path, metadata = tmp_path / "model.gguf", {"deepseek2.expert_weights_scale": 2.55}
    model = models.build("deepseek2", path, mtp=False, config={"num_hidden_layers": 2}, metadata=metadata)
    reply = Driver(path).generate(prompt_of(30), 12, top_logprobs=5)
    with pytest.raises(AssertionError, match="a logprob is off"):
        assert_reply_matches(model, prompt_of(30), reply, TWINS)


def test_sgl_kernels_refuse_latent_attention_without_experts_too(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr("htserve.planning.sgl.find_spec", lambda name: True)
    config = {"num_hidden_layers": 1, "first_k_dense_replace": 1}
    models.build("deepseek2", tmp_path / "model.gguf", mtp=False, joined_kv=True, config=config)
    with pytest.raises(UserError, match="attn_kv_b"):
        plan_for(tmp_path / "model.gguf", gpu, gguf_kernels="sgl")


def test_8_bit_latents_stay_close(tmp_path):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES["deepseek-v3"], config=REAL_LATENT)
    reply = Driver(tmp_path / "model.gguf", kv_cache_dtype="q8_0").generate(prompt_of(100), 12, top_logprobs=5)
    assert_reply_matches(model, prompt_of(100), reply, 0.1)


@pytest.mark.parametrize("name", ["qwen35moe", "deepseek-v3"])
def test_kernels_give_the_same_bits_with_drafts_and_neighbours(tmp_path, gpu, name):
    """A bias on two tokens gets drafts accepted, which a random model's seldom are."""
    models.build(path=tmp_path / "model.gguf", **models.CASES[name], config={} if "qwen" in name else REAL_LATENT)
    n_tokens = 100 if gpu.device.type == "cuda" else 6
    sampling = {"temperature": 4.0, "seed": 1, "logit_bias": {300: 60.0, 301: 60.0}, "top_logprobs": 2}

    plain = Driver(tmp_path / "model.gguf", gpu)
    expected = [plain.generate(prompt_of(length), n_tokens, **sampling) for length in (9, 2)]
    drafting = Driver(tmp_path / "model.gguf", gpu, speculative_algorithm="mtp", speculative_num_steps=2)
    ids = [drafting.submit(prompt_of(length), n_tokens, **sampling) for length in (9, 2)]
    replies = drafting.finish()
    for id, alone in zip(ids, expected, strict=True):
        assert replies[id].tokens == alone.tokens
        assert [step.chosen for step in replies[id].logprobs] == [step.chosen for step in alone.logprobs]
    assert drafting.scheduler.load.accepted > 0


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"expert_gating_func": 4}, "gating function 4"),
        ({"expert_count": 2048}, "2048 experts"),
        ({"expert_count": 64, "expert_used_count": 17}, "17 experts for each token"),
        ({"expert_count": 256, "expert_group_count": 64}, "64 groups of experts"),
        ({"expert_group_count": 5}, "16 experts in 5 groups"),
        ({"attention.kv_lora_rank": 1024}, "kv_rank=1024"),
        ({"rope.dimension_count": 128, "attention.key_length_mla": 256}, "rope_dim=128"),
        ({"attention.temperature_scale": 0.1}, "attention temperature"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, keys, complaint):
    metadata = {f"deepseek2.{key}": value for key, value in keys.items()}
    models.build("deepseek2", tmp_path / "model.gguf", mtp=False, config={"num_hidden_layers": 2}, metadata=metadata)
    with pytest.raises(UserError, match=complaint):
        plan_for(tmp_path / "model.gguf")
