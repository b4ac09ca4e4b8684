"""Contexts beyond the trained one."""

import pytest

from htserve.errors import UserError
from tests import llama_cpp
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.driving import Driver, plan_for
from tests.hibernate.rig import Rig
from tests.models.logprobs import TWINS, reference_rows, reply_error

PROMPT, SHORT = prompt_of(330), {"max_position_embeddings": 320}
YARN = {"yarn_factor": 4.0, "yarn_original_context": 256}  # as Qwen3's card, which names less than its files do


@pytest.fixture(scope="module")
def stretched(tmp_path_factory):
    """A file without YaRN, and a model of the same weights with it."""
    folder = tmp_path_factory.mktemp("yarn")
    models.build("qwen3", folder / "plain.gguf", config=SHORT)
    return folder / "plain.gguf", models.build("qwen3", folder / "unused.gguf", rope="yarn")


def test_the_refusal_names_a_factor_that_is_enough(stretched):
    path, _ = stretched
    for options in {}, {"yarn_factor": 1.5}:
        with pytest.raises(UserError, match="--yarn-factor 2,"):
            plan_for(path, context_length=512, **options)
    assert plan_for(path, context_length=512, yarn_factor=2).context_length == 512
    assert plan_for(path, context_length=None, **YARN).context_length == 1024


def test_the_flags_give_transformers_yarn(stretched):
    path, model = stretched
    assert reply_error(model, PROMPT, Driver(path, **YARN).generate(PROMPT, 3, top_logprobs=5)) < TWINS


@pytest.mark.slow
def test_so_do_llama_cpps_flags(stretched):
    path, model = stretched
    flags = "--rope-scaling", "yarn", "--rope-scale", "4", "--yarn-orig-ctx", "256", "--ctx-size", "1024"
    assert (
        max_error(llama_cpp.logprobs(path, PROMPT[:300], [1], 600, *flags), reference_rows(model, PROMPT[:300], [1]))
        < 1e-3
    )


@pytest.mark.parametrize(
    "case", [{"rope": "llama3"}, {"rope": "linear"}, {"metadata": {"llama.attention.sliding_window": 600}}]
)
def test_a_model_that_yarn_would_not_lengthen_is_not_offered_it(tmp_path, case):
    models.build("llama", tmp_path / "m.gguf", config={"num_hidden_layers": 1}, **case)
    with pytest.raises(UserError, match="Lower it, or leave it out"):
        plan_for(tmp_path / "m.gguf", context_length=2048)
    with pytest.raises(UserError, match="cannot stretch"):
        plan_for(tmp_path / "m.gguf", yarn_factor=2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"yarn_factor": 0.5}, "Give 1 to"),
        ({"yarn_original_context": 256}, "needs --yarn-factor"),
        (YARN | {"yarn_original_context": 321}, "more than the model's 320"),
    ],
)
def test_absurd_flags_are_refused(stretched, options, complaint):
    with pytest.raises(UserError, match=complaint):
        plan_for(stretched[0], **options)


def test_parked_keys_serve_only_the_rope_that_turned_them(stretched, tmp_path):
    def boot(**options):
        return Rig(stretched[0], tmp_path, context_length=300, **options)

    parked = boot(**YARN)
    parked.converse(seed=1, n_slots=0)
    parked.order("park")
    for options, n_pages in (YARN, 6), (YARN | {"yarn_factor": 2.0}, 0), ({}, 0):
        rig = boot(**options)
        assert (rig.boot, len(rig.image.nodes)) == ("restored", n_pages)
