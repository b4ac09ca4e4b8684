"""Every way in which the tests compare numbers fails on a NaN, wherever it is, and on a value that is missing."""

import math

import pytest
import torch

from htserve.server.protocols.common import LOWEST_LOGPROB
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.comparing import assert_finite, max_error, relative_error
from tests.driving import Driver
from tests.models.logprobs import TWINS, logprob_error, reference_rows
from tests.models.sparse import Routing
from tests.models.spy import RouterLog

PROMPT, TOKENS = prompt_of(5), prompt_of(3)


def test_errors_have_their_values():
    assert max_error([[3, 4], [0, 0]], torch.tensor([[3.0, 3.5], [-2, 0]])) == 2
    assert relative_error([3, 5], [3, 4]) == 0.2
    assert relative_error([0], [0]) == 0 and relative_error([1], [0]) == math.inf


@pytest.mark.parametrize("error", [max_error, relative_error])
@pytest.mark.parametrize("bad", [[math.nan, 2, 3], [1, 2, math.nan], [1, -math.inf, 3], [1, 2], [[1, 2, 3]], []])
def test_a_bad_value_on_either_side_is_an_error(error, bad):
    for sides in (bad, [1, 2, 3]), ([1, 2, 3], bad):
        with pytest.raises(AssertionError):
            error(*sides)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.build("llama", tmp_path_factory.mktemp("llama") / "model.gguf", config={"num_hidden_layers": 1})


@pytest.fixture
def steps(model):
    """The model's own likeliest two tokens at each step, with their logprobs."""
    rows = reference_rows(model, PROMPT, TOKENS)
    steps = [[[token, row[token].item()] for token in row.topk(2).indices.tolist()] for row in rows]
    assert logprob_error(model, PROMPT, TOKENS, steps) == 0
    return steps


@pytest.mark.parametrize(("step", "rank"), [(0, 0), (2, 0), (2, 1)])
def test_one_nan_among_the_logprobs_is_an_error(model, steps, step, rank):
    steps[step][rank][1] = math.nan
    with pytest.raises(AssertionError, match="not finite"):
        logprob_error(model, PROMPT, TOKENS, steps)


def test_logprobs_that_are_left_out_are_an_error(model, steps):
    for short in steps[:-1], [*steps[:-1], []]:
        with pytest.raises(AssertionError, match="a token has no logprobs"):
            logprob_error(model, PROMPT, TOKENS, short)
    assert logprob_error(model, PROMPT, TOKENS, [*steps[:-1], steps[-1][1:]]) > TWINS


def test_what_a_server_sends_for_nan_is_an_error():
    assert_finite([-0.5, -30.0])
    for bad in math.nan, LOWEST_LOGPROB:
        with pytest.raises(AssertionError, match="not finite"):
            assert_finite([-0.5, bad])


def test_a_driver_notices_nan_in_decoding_alone(tmp_path):
    """So tests that only compare one reply with another cannot agree on the tokens that NaN leads to."""
    driver = Driver(build_quick(tmp_path / "model.gguf"))
    launch = driver.runner.launch

    def launch_then_poison(step):
        launch(step)
        driver.ctx.caches.slots[:, 1024:] = 255  # NaN in the recurrent state, which follows a header

    driver.runner.launch = launch_then_poison
    driver.generate(PROMPT, 1)
    with pytest.raises(AssertionError, match="not finite"):
        driver.generate(TOKENS, 3)


def test_nan_in_a_router_is_an_error(tmp_path, monkeypatch):
    log, experts = RouterLog(tmp_path / "unused"), torch.zeros(2, 1).numpy()
    monkeypatch.setattr(log, "read", lambda: (torch.tensor([[0.0, 1], [math.nan, 1]]).numpy(), experts))
    with pytest.raises(AssertionError, match="not finite"):
        Routing(log, TWINS)
    monkeypatch.setattr(log, "read", lambda: (torch.tensor([[0.0, 1], [2, 1]]).numpy(), experts))
    with pytest.raises(AssertionError, match="not finite"):
        Routing(log, TWINS).find(torch.tensor([[0.0, 1], [math.nan, 1]]))
