"""Every architecture that pools, against transformers, with inputs of many lengths in one pass."""

import json
import weakref

import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint, resolve
from htserve.errors import UserError
from htserve.layers import encoder
from htserve.messages import Submit
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.figures import GIB
from tests.builders import pooled, seeded
from tests.comparing import relative_error
from tests.driving import Driver


def saved(build, *arguments):
    def written(folder):
        model = build(folder / "model", *arguments)
        return model.path, model.pooled

    return written


CASES = {
    "bert": saved(pooled.bert),
    "bert-cls": saved(pooled.bert, "cls_token"),
    "qwen3": saved(pooled.qwen_embedding),
    "nomic-bert": lambda folder: (folder / "m.gguf", pooled.nomic(folder / "m.gguf")),
    "gemma-embedding": lambda folder: (folder / "m.gguf", pooled.gemma(folder / "m.gguf")),
}


def vectors(driver, inputs):
    """And the number of passes that they took."""
    scheduler, outputs, n_passes = driver.scheduler, {}, 0
    for id, tokens in enumerate(inputs):
        scheduler.submit(Submit(id, tokens, 0))
    while not scheduler.is_idle:
        if step := scheduler.next_step():
            driver.runner.launch(step)
            n_passes += 1
        else:
            outputs |= {output.id: output for output in scheduler.complete(driver.runner.collect())}
    return [np.frombuffer(outputs[id].vector, np.float32).copy() for id in range(len(inputs))], n_passes


def check(case, folder, gpu, *batches):
    path, reference = CASES[case](folder)
    driver = Driver(path, gpu, context_length=None, max_running_requests=None)
    for lengths in batches:
        inputs = [[token % 400 for token in seeded.prompt_of(length)] for length in lengths]
        got, n_passes = vectors(driver, inputs)
        assert n_passes < 5
        for vector, tokens in zip(got, inputs, strict=True):
            assert relative_error(vector, reference(tokens)) < 0.01


@pytest.mark.parametrize("case", CASES)
def test_twins_match_transformers(tmp_path, case):
    check(case, tmp_path, None, [1, 2, 5, 7, 8, 18, 31, 40, 320, 100])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["bert", "qwen3", "nomic-bert", "gemma-embedding"])
def test_kernels_match_transformers(tmp_path, gpu, case):
    """The first pass is long enough for cuBLAS, and the second takes the fixed-order kernel."""
    check(case, tmp_path, gpu, [1, 18, 31, 250], [3, 20])


def test_no_mask_outlives_its_pass(tmp_path, monkeypatch):
    """On a card it is cut from the activations' block, which a sleep could then not free."""
    masks = []

    def noting_the_mask(*arguments, attend=encoder.attend):
        masks.append(weakref.ref(arguments[-1]))
        return attend(*arguments)

    monkeypatch.setattr(encoder, "attend", noting_the_mask)
    pooled.gemma(tmp_path / "m.gguf")
    driver = Driver(tmp_path / "m.gguf", context_length=None, max_running_requests=None)
    vectors(driver, [list(range(40)), list(range(50))])
    assert masks and all(mask() is None for mask in masks)


def test_an_embedding_model_leaves_most_of_a_card_to_others(tmp_path):
    plan = make_plan(open_checkpoint(pooled.qwen_embedding(tmp_path).path), parse_cards("RTX 3090"), Options())
    assert plan.card_bytes < 1.5 * GIB and plan.max_running >= 64 and plan.drafter == "none"


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("1_Pooling/config.json", None, "how its tokens become one vector"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max_tokens"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "has the module"),
    ],
)
def test_a_pooling_that_would_differ_is_refused(tmp_path, file, content, complaint):
    path = pooled.bert(tmp_path).folder / file
    path.write_text(json.dumps(content)) if content else path.unlink()
    with pytest.raises(UserError, match=complaint):
        resolve(str(tmp_path))
