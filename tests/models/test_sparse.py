"""The mixture-of-experts architectures on one rank, against transformers and against themselves."""

import pytest

from htserve.errors import UserError
from tests.builders import models
from tests.builders.conversion import write_gguf
from tests.builders.models import REAL_LATENT
from tests.builders.seeded import prompt_of
from tests.driving import Driver, plan_for
from tests.models.logprobs import KERNELS, TWINS, reply_error
from tests.models.sparse import same_experts
from tests.models.spy import RouterLog
from tests.tiers import slow_except

Q8_LATENTS = 0.1
TOLERANCES = [TWINS, KERNELS, Q8_LATENTS]


def assert_reply_matches(model, routers, prompt, reply, tolerance):
    with same_experts(model, routers, tolerance):
        assert reply_error(model, prompt, reply) < tolerance, "a logprob is off"


@pytest.mark.parametrize("name", models.SPARSE)
def test_twins_match_transformers(tmp_path, routers, name):
    """Through chunked prefill and decoding, and again after a prefix hit."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver, prompt = Driver(tmp_path / "model.gguf", changes={"chunk_tokens": 50}), prompt_of(135)
    reply = driver.generate(prompt, 12, temperature=1.0, top_logprobs=5)
    assert_reply_matches(model, routers, prompt, reply, TWINS)
    next_turn = [*prompt, *reply.tokens, 300, 301]
    reply = driver.generate(next_turn, 12, temperature=1.0, top_logprobs=5)
    assert reply.n_cached >= 128
    assert_reply_matches(model, routers, next_turn, reply, TWINS)


@pytest.mark.parametrize(
    "name",
    slow_except(["mixtral", "qwen3moe", "qwen35moe", "deepseek-v3", "deepseek-v2-lite"], "mixtral", "deepseek-v3"),
)
def test_kernels_match_transformers(tmp_path, gpu, routers, name):
    """The long prompt's activations are row-major, and the short ones share a pass of tiled ones."""
    config = {"num_hidden_layers": 2} if name != "qwen35moe" else {}
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name], config=config)
    driver = Driver(tmp_path / "model.gguf", gpu, changes={"chunk_tokens": 140})
    prompts = {
        driver.submit(prompt, 3, temperature=1.0, top_logprobs=5): prompt for prompt in map(prompt_of, (150, 1, 21))
    }
    replies = driver.finish()
    for id, prompt in prompts.items():
        assert_reply_matches(model, routers, prompt, replies[id], KERNELS)


def one_router(folder, **keys):
    """A model whose last layer alone is sparse, and the reply of a file that has other `keys`."""
    path, metadata = folder / "model.gguf", {f"deepseek2.{key}": value for key, value in keys.items()}
    model = models.build("deepseek2", path, mtp=False, config={"num_hidden_layers": 2}, metadata=metadata)
    return model, Driver(path).generate(prompt_of(30), 12, temperature=1.0, top_logprobs=5)


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_the_comparison_sees_experts_that_weigh_too_much(tmp_path, routers, tolerance):
    """By 2% at a tolerance of 0.02, and so on."""
    model, reply = one_router(tmp_path, expert_weights_scale=2.5 * (1 + tolerance))
    with pytest.raises(AssertionError, match="a logprob is off"):
        assert_reply_matches(model, routers, prompt_of(30), reply, tolerance)


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_the_comparison_sees_a_router_whose_logits_are_off(tmp_path, routers, tolerance):
    """They keep their order, and are 2% too small at a tolerance of 0.02."""
    model, reply = one_router(tmp_path)
    assert_reply_matches(model, routers, prompt_of(30), reply, tolerance)
    model.model.layers[1].mlp.gate.weight *= 1 + tolerance
    with pytest.raises(AssertionError, match="a router's logit is off"):
        assert_reply_matches(model, routers, prompt_of(30), reply, tolerance)


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_the_comparison_sees_a_wrong_choice_among_right_logits(tmp_path, routers, tolerance):
    """The file takes its experts from three groups, and the model from two."""
    model, reply = one_router(tmp_path, expert_group_used_count=3)
    with pytest.raises(AssertionError, match="not among the top k"):
        assert_reply_matches(model, routers, prompt_of(30), reply, tolerance)


def test_the_comparison_follows_a_tie_that_fell_the_other_way(tmp_path, routers):
    """A token's fourth expert is just behind its third in the file, and just ahead of it in the model."""
    model = models.build("qwen3moe", tmp_path / "model.gguf", config={"num_hidden_layers": 1})
    prompt, router, inputs = prompt_of(1), model.model.layers[0].mlp.gate, []
    with router.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[0])):
        models.logits(model, prompt)
    (x,) = inputs
    third, fourth = (router.weight @ x).topk(4).indices[2:]
    router.weight[fourth] = router.weight[third] - TWINS / 4 * x / x.square().sum()
    write_gguf(model, "qwen3moe", tmp_path / "model.gguf")
    reply = Driver(tmp_path / "model.gguf").generate(prompt, 1, top_logprobs=5)

    router.weight[fourth] += TWINS / 2 * x / x.square().sum()
    assert reply_error(model, prompt, reply) > 5 * TWINS
    assert_reply_matches(model, routers, prompt, reply, TWINS)


def test_sgl_kernels_refuse_latent_attention_without_experts_too(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr("htserve.planning.sgl.find_spec", lambda name: True)
    config = {"num_hidden_layers": 1, "first_k_dense_replace": 1}
    models.build("deepseek2", tmp_path / "model.gguf", mtp=False, joined_kv=True, config=config)
    with pytest.raises(UserError, match="attn_kv_b"):
        plan_for(tmp_path / "model.gguf", gpu, gguf_kernels="sgl")


def test_8_bit_latents_stay_close(tmp_path, routers):
    model = models.build(path=tmp_path / "model.gguf", **models.CASES["deepseek-v3"], config=REAL_LATENT)
    reply = Driver(tmp_path / "model.gguf", kv_cache_dtype="q8_0").generate(prompt_of(100), 12, top_logprobs=5)
    assert_reply_matches(model, routers, prompt_of(100), reply, Q8_LATENTS)


@pytest.mark.parametrize("name", slow_except(["qwen35moe", "deepseek-v3"], "qwen35moe"))
def test_kernels_give_the_same_bits_with_drafts_and_neighbours(tmp_path, gpu, name):
    """A bias on two tokens gets drafts accepted, which a random model's seldom are."""
    models.build(path=tmp_path / "model.gguf", **models.CASES[name], config={} if "qwen" in name else REAL_LATENT)
    n_tokens = 100 if gpu.device.type == "cuda" else 6
    sampling = {"temperature": 4.0, "seed": 1, "logit_bias": {300: 60.0, 301: 60.0}, "top_logprobs": 2}

    with RouterLog(tmp_path / "routers.log").recording():  # as it runs when it is held to transformers: with no graphs
        plain = Driver(tmp_path / "model.gguf", gpu)
        expected = [plain.generate(prompt_of(length), n_tokens, **sampling) for length in (9, 2)]
    drafting = Driver(tmp_path / "model.gguf", gpu, speculative_algorithm="mtp", speculative_num_steps=2)
    ids = [drafting.submit(prompt_of(length), n_tokens, **sampling) for length in (9, 2)]
    replies = drafting.finish()
    for id, alone in zip(ids, expected, strict=True):
        assert replies[id].tokens == alone.tokens
        assert replies[id].chosen == alone.chosen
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
