"""Gemma 4's assistant, as llama.cpp's converter writes it, against transformers."""

import pytest
import torch
import transformers

from htserve.errors import UserError
from tests import llama_cpp
from tests.builders import families, seeded
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.driving import ON_CPU, Driver, plan_for
from tests.speculative.watching import watch_chances, watch_windows
from tests.threads import generate_together, split_drivers

pytestmark = pytest.mark.slow

DEPTH, PROMPT = 4, prompt_of(2 * families.WINDOW + 5)
DRAFTING = {"speculative_algorithm": "mtp", "speculative_num_steps": DEPTH}


def build_assistant(family):
    text = (
        families.COMMON | families.FAMILIES[family].config | dict.fromkeys(["pad_token_id", "final_logit_softcapping"])
    )
    text |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    text |= {"layer_types": [families.LOCAL] * 2 + [families.GLOBAL], "num_kv_shared_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=families.COMMON["hidden_size"])
    model = transformers.Gemma4AssistantForCausalLM._from_config(config, attn_implementation="eager")
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        noise = torch.from_numpy(seeded.normal(tensor.shape, "assistant", key))
        tensor.copy_(1 + 0.2 * noise if tensor.ndim == 1 else 3 * noise / tensor.shape[-1] ** 0.5)
    return model


@pytest.fixture(scope="module", params=["gemma4", "gemma4-small"])
def pair(request, tmp_path_factory):
    """The assistant's file lies beside the target's."""
    target, path = families.convert(request.param, tmp_path_factory.mktemp("target"))
    converted = llama_cpp.convert(build_assistant(request.param), tmp_path_factory.mktemp("assistant"))
    converted.rename(path.with_name("mtp-model.gguf"))
    return target, build_assistant(request.param), path


@torch.no_grad()
def drafted_by_transformers(target, assistant, tokens):
    """The drafts after `tokens`, and each one's probability among the ten likeliest."""
    seen = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    state, kv, position = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states), torch.tensor([[len(tokens) - 1]])
    kv[families.LOCAL] = tuple(rows[:, :, 1 - families.WINDOW :] for rows in kv[families.LOCAL])  # as its cache keeps
    drafts, chances = [tokens[-1]], []
    for _ in range(DEPTH):
        joined = torch.cat([target.get_input_embeddings()(torch.tensor([drafts[-1:]])), state], -1)
        output = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=kv)
        state, (best, likeliest) = output.last_hidden_state, output.logits[0, 0].topk(10)
        drafts.append(likeliest[0].item())
        chances.append(best.softmax(0)[0].item())
    return drafts[1:], chances


def test_its_drafts_and_their_probabilities_are_transformers(pair, monkeypatch):
    target, assistant, path = pair
    driver = Driver(path, **DRAFTING)
    windows, chances = watch_windows(driver, with_history=True), watch_chances(monkeypatch)
    driver.generate(PROMPT, 12)
    expected = [drafted_by_transformers(target, assistant, history) for history, _ in windows[:4]]
    assert [drafts for _, drafts in windows[:4]] == [drafts for drafts, _ in expected]
    assert max_error(chances[: 4 * DEPTH], [chance for _, each in expected for chance in each]) < 0.01


@pytest.mark.parametrize(
    "split",
    [{"rank_tp_ratio": (2, 1, 1)}, {"rank_layer_ratio": (1, 1)}, {"rank_tp_ratio": (1, 1), "rank_kv_ratio": (1, 2)}],
)
def test_a_split_drafts_the_same(pair, split):
    target, assistant, path = pair
    drivers = split_drivers(path, **DRAFTING, **split)
    windows = watch_windows(drivers[0], with_history=True)
    generate_together(drivers, PROMPT, 8)
    for history, drafts in windows[:2]:
        assert drafts == drafted_by_transformers(target, assistant, history)[0]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_kernels_draft_the_same_first_token_and_change_none(pair, gpu, on_gpu):
    target, assistant, path = pair
    device = {"gpu": gpu} if on_gpu else ON_CPU
    driver, prompt = Driver(path, **device, **DRAFTING), PROMPT[: families.WINDOW + 3]
    windows = watch_windows(driver, with_history=True)
    assert driver.generate(prompt, 4).tokens == Driver(path, **device).generate(prompt, 4).tokens
    history, drafts = windows[0]
    assert drafts[0] == drafted_by_transformers(target, assistant, history)[0][0]


def test_it_is_refused_for_a_model_without_its_layers(pair, tmp_path):
    _, other = families.convert("gemma4", tmp_path, sliding_window=40)
    with pytest.raises(UserError, match=f"a window of {families.WINDOW}, and the model has none"):
        plan_for(
            other, speculative_algorithm="auto", speculative_draft_model_path=str(pair[2].with_name("mtp-model.gguf"))
        )
