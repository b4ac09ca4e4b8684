"""Each further family as llama.cpp's converter writes it, against transformers and llama.cpp."""

import gguf
import pytest

from htserve.distributed import Communicator
from tests import llama_cpp
from tests.builders import families, models, writer
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.cpu.test_models import assert_as_close_as_the_twins
from tests.driving import Driver, plan_for
from tests.hibernate.rig import Rig
from tests.models.logprobs import KERNELS, TWINS, reference_rows, reply_error
from tests.models.sparse import same_experts
from tests.offload.spilling import spilling
from tests.runtime.test_dp_attention import REQUESTS, Ranks, assert_alike, replies
from tests.threads import drivers_of, generate_split, generate_together

pytestmark = pytest.mark.slow

PROMPT = prompt_of(3 * families.WINDOW + 5)
SAMPLING = {"temperature": 1.0, "top_logprobs": 5, "seed": 1}
# Only two tokens are allowed, so that some drafts are right.
COIN_PROMPT = [7, 8, 8, 7, 7, 7, 8, 7, 8, 8, 8] * 4
COIN = {"logit_bias": {7: 100.0, 8: 100.0}, "temperature": 5.0, "seed": 1}
CHUNKED = {"changes": {"chunk_tokens": 50}}
FP32, GELU_TABLE = 1e-3, 2e-2  # how far llama.cpp's logprobs may be off. It looks GELU up in a table of fp16.
# b9222 cannot load these. So here are f5e6915's logprobs of tokens 0 to 5, after PROMPT and token 1.
RECORDED = {
    "glm4_moe_lite": [-11.7809, -12.0535, -12.5484, -9.4868, -12.9666, -9.3144],
    "muse_glimmer_text": [-11.1458, -14.2155, -6.6781, -9.9659, -5.4948, -9.079],
    "qwen3_next": [-13.4159, -8.1617, -12.4555, -18.4555, -7.5044, -11.9618],
}
SPARSE = [name for name, family in families.FAMILIES.items() if any("experts" in key for key in family.config)]
SPLITS = {
    "tensors": {"rank_tp_ratio": (2, 1, 1)},
    "tokens": {"rank_tp_ratio": (1, 1), "rank_kv_ratio": (1, 3)},
    "layers": {"rank_layer_ratio": (1, 1)},
    "grid": {"rank_tp_ratio": ((1, 1), (1,)), "rank_layer_ratio": (1, 1)},
}


@pytest.fixture(scope="module", params=families.FAMILIES)
def converted(request, tmp_path_factory):
    return families.convert(request.param, tmp_path_factory.mktemp(request.param))


def assert_matches(model, routers, reply, tolerance=TWINS, prompt=PROMPT):
    with same_experts(model, routers, tolerance):
        assert reply_error(model, prompt, reply) < tolerance


def test_one_rank_matches_transformers(converted, routers):
    model, path = converted
    assert_matches(model, routers, Driver(path, **CHUNKED).generate(PROMPT, 8, **SAMPLING))


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_matches_transformers(converted, routers, split):
    model, path = converted
    assert_matches(model, routers, generate_split(path, PROMPT, 4, SAMPLING, **CHUNKED, **SPLITS[split]))


@pytest.mark.parametrize("converted", SPARSE, indirect=True)
def test_data_parallel_attention_gives_one_ranks_replies(converted):
    _, path = converted
    assert_alike(replies(Ranks(path, (2, 1)), REQUESTS), replies(Driver(path), REQUESTS), TWINS)


def test_kernels_match_transformers(converted, routers, gpu):
    model, path = converted
    prompt = PROMPT[: families.WINDOW + 6]
    assert_matches(model, routers, Driver(path, gpu).generate(prompt, 3, **SAMPLING), KERNELS, prompt)


@pytest.mark.gpu
@pytest.mark.parametrize("split", ["tensors", "tokens", "layers"])
def test_a_split_on_a_card_matches_transformers(converted, routers, gpu, split):
    model, path = converted
    reply = generate_split(path, PROMPT, 4, SAMPLING, gpu=gpu, **CHUNKED, **SPLITS[split])
    assert_matches(model, routers, reply, KERNELS)


def drafting(model):
    return {"speculative_algorithm": "mtp" if hasattr(model, "mtp") else "ngram", "speculative_num_steps": 3}


@pytest.mark.parametrize("on_card", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_drafts_leave_the_tokens_unchanged(converted, gpu, on_card):
    (model, path), device = converted, gpu if on_card else None
    plain, driver = Driver(path, device), Driver(path, device, **drafting(model))
    assert driver.generate(COIN_PROMPT, 40, **COIN).tokens == plain.generate(COIN_PROMPT, 40, **COIN).tokens
    assert 0 < driver.scheduler.load.accepted < driver.scheduler.load.drafted


@pytest.mark.parametrize("split", ["tokens", "grid"])
def test_a_split_that_drafts_goes_on_after_hibernation(converted, tmp_path, split):
    model, path = converted

    def boot():
        rig = Rig(path, tmp_path, **SPLITS[split], **drafting(model))
        drivers = drivers_of(path, [memory.context(Communicator.solo()) for memory in rig.memories])
        for driver in drivers:
            driver.scheduler.import_cache(rig.image)
        return rig, drivers

    rig, drivers = boot()
    said = COIN_PROMPT + generate_together(drivers, COIN_PROMPT, 8, **COIN).tokens
    assert drivers[0].scheduler.load.drafted
    rig.image = drivers[0].scheduler.export_cache()
    rig.order("park")
    (rig, drivers), plain, next_turn = boot(), Driver(path), [*said, 9, 10]
    assert rig.boot == "restored" and said == COIN_PROMPT + plain.generate(COIN_PROMPT, 8, **COIN).tokens
    reply, expected = generate_together(drivers, next_turn, 2, **SAMPLING), plain.generate(next_turn, 2, **SAMPLING)
    assert reply.n_cached >= 32 and reply.tokens == expected.tokens
    assert max_error(reply.chosen, expected.chosen) < TWINS


@pytest.mark.parametrize("converted", [name for name, it in families.FAMILIES.items() if it.mtp], indirect=True)
def test_the_mtp_layer_predicts_what_transformers_layers_would(converted):
    model, path = converted
    driver, predictions = Driver(path, speculative_algorithm="mtp", speculative_num_steps=1), []
    drafter = driver.runner._model._drafter
    head, drafter._head = drafter._head, lambda *arguments: predictions.append(head(*arguments)) or predictions[-1]
    first, _ = driver.generate(PROMPT, 2).tokens
    assert max_error(predictions[0][0], models.draft_logits(model, [*PROMPT, first])[-1]) < TWINS


@pytest.mark.parametrize("converted", ["qwen3next"], indirect=True)
def test_older_files_keep_the_checkpoints_fused_inputs(converted, routers, tmp_path):
    model, path = converted
    reader, older = gguf.GGUFReader(path), tmp_path / "older.gguf"
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith("qwen3next.")}
    file = writer.start(older, "qwen3next", {}, model.config.vocab_size, metadata=keys)
    for tensor in reader.tensors:
        if tensor.name.endswith(".attn_qkv.weight"):
            fused = model.model.layers[int(tensor.name.split(".")[1])].linear_attn.in_proj_qkvz.weight
            writer.add_tensor(file, tensor.name.replace("attn_qkv", "ssm_in"), fused)
        elif not tensor.name.endswith(".attn_gate.weight"):
            writer.add_tensor(file, tensor.name, tensor.data)
    writer.finish(file)
    assert_matches(model, routers, generate_split(older, PROMPT, 2, SAMPLING, **SPLITS["tensors"]))


def test_offload_changes_no_bit(converted, gpu):
    (_, path), prompt = converted, PROMPT[: families.WINDOW + 6]
    plan = plan_for(path, gpu, {"chunk_tokens": 16})
    resident, offloaded = (
        Driver(path, gpu, plan=it).generate(prompt, 2, **SAMPLING) for it in (plan, spilling(plan, 1))
    )
    assert offloaded == resident


def test_the_cpus_kernels_match_transformers(converted):
    assert_as_close_as_the_twins(*converted, PROMPT)


def test_llama_cpp_matches_transformers(converted):
    """So what matches transformers matches llama.cpp, which cannot be made to follow the engine's choice of experts."""
    model, path = converted
    config, expected = model.config.get_text_config(), reference_rows(model, PROMPT, [1, 2])
    if config.model_type in RECORDED:
        assert max_error(RECORDED[config.model_type], expected[-1, :6]) < FP32
    else:
        tolerance = GELU_TABLE if "gemma" in config.model_type else FP32
        beta = str(config.rope_parameters.get("beta_fast", 32))  # it ignores that key in Kimi's files
        rows = llama_cpp.logprobs(path, PROMPT, [1, 2], config.vocab_size, "--yarn-beta-fast", beta)
        assert max_error(rows, expected) < tolerance
