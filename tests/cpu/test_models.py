"""Whole models on the CPU's kernels."""

import pytest

from htserve.planning import Options, make_plan
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.driving import ON_CPU, Driver
from tests.models.logprobs import TWINS, reply_error
from tests.models.sparse import same_experts
from tests.models.spy import RouterLog
from tests.tiers import slow_except

SAMPLING = {"temperature": 1.0, "top_logprobs": 5, "seed": 1}


def assert_was_replayed(driver):
    tapes = [step.forward.tape for step in driver.runner.decode_steps.values() if step.forward.tape]
    assert tapes and [tape.obstacle for tape in tapes] == [None] * len(tapes)


def assert_as_close_as_the_twins(model, path, prompt):
    """`path` has float weights. Only quantized ones make the kernels round their input."""
    options = {"changes": {"chunk_tokens": 50}, **ON_CPU}
    with RouterLog(path.with_name("cpu.log")).recording() as routers:  # which keeps a sparse model from being replayed
        reply = Driver(path, **options).generate(prompt, 12, **SAMPLING)
    with same_experts(model, routers, TWINS):
        assert reply_error(model, prompt, reply) < TWINS
    driver = Driver(path, **options)
    assert driver.generate(prompt, 12, **SAMPLING) == reply
    assert_was_replayed(driver)


@pytest.mark.parametrize("name", slow_except(list(models.CASES), "qwen35moe", "deepseek-v3-joined"))
def test_float_weights_match_transformers(tmp_path, use_cpu, name):
    use_cpu()
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name] | {"quantized": False})
    assert_as_close_as_the_twins(model, tmp_path / "model.gguf", prompt_of(135))


@pytest.mark.parametrize("shape", slow_except(["dense", "sparse"], "dense"))
def test_drafts_batches_and_threads_change_no_bit(tmp_path, use_cpu, shape):
    path = build_quick(tmp_path / "model.gguf", noise=0.5, **({"n_experts": 8} if shape == "sparse" else {}))
    prompts = [prompt_of(n) for n in (70, 5, 33)]
    use_cpu(n_threads=1)
    alone = Driver(path, **ON_CPU)
    expected = [alone.generate(prompt, 20, **SAMPLING) for prompt in prompts]
    use_cpu(n_threads=3)
    driver = Driver(path, speculative_algorithm="mtp", speculative_num_steps=3, **ON_CPU)
    ids = [driver.submit(prompt, 20, **SAMPLING) for prompt in prompts]
    replies = driver.finish()
    assert [replies[id] for id in ids] == expected
    assert_was_replayed(driver)


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q8_0"])
def test_weights_take_what_they_do_in_the_file(header, quant):
    checkpoint = header(quant=quant)
    plan = make_plan(checkpoint, [], Options(device="cpu"), host_bytes=64 << 30)
    assert 0.99 < plan.ranks[0].budget.weights / checkpoint.files[0].stat().st_size < 1.01
