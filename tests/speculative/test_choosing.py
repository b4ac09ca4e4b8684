"""Which drafter a model gets, and which it refuses."""

import pytest

from htserve.checkpoint import open_checkpoint
from htserve.errors import UserError
from htserve.planning import Options
from htserve.planning.drafting import with_drafter
from tests.builders.drafters import CASES, N_VOCAB, build_drafter
from tests.builders.synthetic import build_quick
from tests.driving import plan_for


@pytest.fixture
def target(tmp_path):
    return build_quick(tmp_path / "Model-Q8_0.gguf", n_vocab=N_VOCAB, mtp=False)


def planned(target, drafter=None, algorithm="auto", **options):
    return plan_for(
        target, speculative_algorithm=algorithm, speculative_draft_model_path=drafter and str(drafter), **options
    )


@pytest.mark.parametrize("case", CASES)
def test_the_kind_comes_from_the_file_and_the_plan_counts_its_weights(tmp_path, target, case):
    drafter = build_drafter(tmp_path / "any.gguf", case)
    plan, plain = planned(target, drafter), planned(target, algorithm="none")
    assert plan.models.draft.title.lower().replace("-", "").replace(" ", "") == case.partition("-")[0]
    n_bytes = sum(tensor.n_bytes for tensor in open_checkpoint(drafter).tensors.values() if tensor.name != "d2t")
    assert plan.ranks[0].budget.weights - plain.ranks[0].budget.weights >= n_bytes


@pytest.mark.parametrize(
    ("case", "keys", "options", "words"),
    [
        ("eagle3", {"target_hidden_size": 256}, {}, "hidden states have 256 values, and the model's 128"),
        ("dflash", {"target_layers": [1, 40]}, {}, "it reads layer 40, and the model has 4"),
        ("dflash", {"n_vocab": 400}, {}, "drafts for another model"),
        ("dflash", {"block_size": 4}, {"speculative_num_steps": 4}, "block holds 3"),
        ("dflash", {"attention.kv_lora_rank": 512}, {}, "kv_lora_rank"),
        ("eagle3", {}, {"algorithm": "dflash"}, "is for eagle3"),
        ("eagle3", {}, {"algorithm": "ngram"}, "uses no draft model"),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused_by_what_differs(tmp_path, target, case, keys, options, words):
    with pytest.raises(UserError, match=words):
        planned(target, build_drafter(tmp_path / "draft.gguf", case, **keys), **options)


def test_a_drafter_is_no_model_and_a_kind_needs_its_file(tmp_path, target):
    with pytest.raises(UserError, match="is a drafter"):
        planned(build_drafter(tmp_path / "draft.gguf", "eagle3"))
    with pytest.raises(UserError, match="needs a draft model"):
        planned(target, algorithm="eagle3")


def test_the_first_file_beside_the_model_that_suits_it_is_used(tmp_path, target):
    build_drafter(tmp_path / "dflash-Model-Q8_0.gguf", "dflash", target_layers=[40])
    build_drafter(tmp_path / "dspark-Other.gguf", "dspark")
    build_drafter(tmp_path / "eagle3-Model.gguf", "eagle3")
    assert [planned(target, algorithm=it).drafter for it in ("auto", "dspark", "none")] == ["eagle3", "dspark", "none"]
    passed_over, used = with_drafter(open_checkpoint(target), Options()).notes
    assert "dflash-Model-Q8_0.gguf" in passed_over and "reads layer 40" in passed_over and "eagle3-Model" in used


def test_a_file_beside_the_model_costs_no_parked_conversation(tmp_path, target):
    build_drafter(tmp_path / "eagle3-Model.gguf", "eagle3")

    def opened(algorithm, n_parked_files):
        options = Options(speculative_algorithm=algorithm)
        return with_drafter(open_checkpoint(target), options, lambda files: len(files) == n_parked_files)

    assert not (kept := opened("auto", 1)).drafter and "--speculative-algorithm eagle3" in kept.notes[-1]
    assert opened("eagle3", 1).drafter and opened("auto", 2).drafter
