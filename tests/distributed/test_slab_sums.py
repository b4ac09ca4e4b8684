"""A long prefill pass's sums, which cross as fp16 while the next slab is multiplied, between real processes."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from htserve.layers import row_parallel
from htserve.layers.quantization.gguf import Weights
from htserve.layers.quantization.gguf.halves import narrowed
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.distributed.ranks import run_ranks
from tests.distributed.test_row_sums import join, ready_driver
from tests.models.logprobs import KERNELS, reply_error
from tests.threads import ThreadCommunicator

N_RANKS, N_ROWS, WIDTH = 3, 131, 48
PROMPT = prompt_of(35)


def parts_and_bias():
    """The last columns lie beyond fp16, and the first two values overflow the headroom too."""
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(N_RANKS, N_ROWS, WIDTH, generator=generator) * torch.logspace(-2, 5, WIDTH)
    parts[:, 0, 0], parts[:, 0, 1] = 600_000, torch.tensor([2e6, -2e6, 0])
    return parts, torch.randn(WIDTH, generator=generator)


def take_part(rank, folder):
    group, gpu = join(rank, N_RANKS, folder)
    parts, bias = parts_and_bias()
    own, batch, n_started = parts[rank].to(gpu.device), SimpleNamespace(decoding=False, n_rows=N_ROWS), []
    context = partial(SimpleNamespace, tp=group, gpu=gpu, empty=own.new_empty)
    halved, exact = (
        row_parallel.RankSum(context(plan=SimpleNamespace(allow_low_precision=allowed)), bias.to(gpu.device))
        for allowed in (True, False)
    )
    gpu.finish()
    group.agree(True)

    def slabs():
        for slab in narrowed(own).tensor_split(3):
            n_started.append(sum(call.kwargs["async_op"] for call in all_reduce.call_args_list))
            yield slab

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        total = halved.of_slabs(slabs()).cpu().numpy()
    n_saturated, unrounded = int(gpu.n_saturated), exact(own, batch).cpu().numpy()
    return SimpleNamespace(total=total, n_started=n_started, n_saturated=n_saturated, unrounded=unrounded)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(N_RANKS, take_part, tmp_path_factory.mktemp("ranks"))


def test_each_slab_leaves_before_the_next_is_made(ranks):
    assert [rank.n_started for rank in ranks] == [[0, 1, 2]] * N_RANKS


def test_all_ranks_get_the_same_sum_and_count_what_overflowed(ranks):
    parts, bias = (each.double().numpy() for each in parts_and_bias())
    roundings = 3 * 2**-11 * abs(parts).sum(0) + 3e-6  # of the parts and of two sums; and fp16's least steps
    for rank in ranks:
        assert rank.total[:, 2:].tobytes() == ranks[0].total[:, 2:].tobytes() and rank.n_saturated == 2
        assert (abs(rank.total - parts.sum(0) - bias) <= roundings).flatten()[2:].all()


def test_the_sums_stay_fp32_for_one_who_asks(ranks):
    parts, bias = parts_and_bias()
    assert all((rank.unrounded == (parts[0] + parts[1] + parts[2] + bias).numpy()).all() for rank in ranks)


@pytest.mark.parametrize(
    ("n_rows", "decoding", "n_ranks", "n_slabs"),
    [
        (127, False, 2, 0),
        (128, False, 2, 1),
        (1023, False, 2, 1),
        (1024, False, 2, 2),
        (4096, False, 2, 4),
        (4096, True, 2, 0),
        (4096, False, 1, 0),
    ],
)
def test_only_a_splits_long_prefill_goes_in_slabs(gpu, n_rows, decoding, n_ranks, n_slabs):
    group = ThreadCommunicator(0, n_ranks, {})
    rank_sum = row_parallel.RankSum(SimpleNamespace(tp=group, gpu=gpu, plan=SimpleNamespace(allow_low_precision=True)))
    assert rank_sum.count_slabs(SimpleNamespace(decoding=decoding, n_rows=n_rows)) == n_slabs


def generate(rank, folder, path, ratio):
    """Rank 0 takes cuBLAS and the others the tiled kernels, as unlike cards may. Gives the rows of each slab too."""
    group, gpu = join(rank, len(ratio), folder)
    row_parallel.MIN_HALVED_ROWS = row_parallel.SLAB_ROWS = 10
    Weights.prefers_tiled = lambda self, n_tokens: rank > 0
    group.start_sum = mock.Mock(wraps=group.start_sum)
    driver = ready_driver(path, ratio, group, gpu)
    return driver.generate(PROMPT, 2, top_logprobs=3), [len(call.args[0]) for call in group.start_sum.call_args_list]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "ratio", "ffn_rows"), [("qwen35", (30, 1, 1), [12, 12, 11]), ("qwen35moe", (2, 1), [35])]
)
def test_a_split_that_prefills_in_slabs_gives_the_models_logprobs(tmp_path, case, ratio, ffn_rows):
    path = tmp_path / "model.gguf"
    model = models.build(path=path, **models.CASES[case])
    (reply, rows), *others = run_ranks(len(ratio), generate, tmp_path, path, ratio)
    assert reply_error(model, PROMPT, reply) < KERNELS
    assert rows == [12, 12, 11, *ffn_rows] * model.config.num_hidden_layers
    assert all(other == (reply, rows) for other in others)
