"""A decode step's rounded sums and the norms that they make, between real processes, on a card or in the emulator."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch

from htserve.cuda import Gpu
from htserve.distributed import Communicator, connect
from htserve.distributed.exchange import LANES, PIECE_COLUMNS
from htserve.layers.residual import Residual, evaluate
from htserve.layers.row_parallel import RankSum
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.comparing import relative_error
from tests.distributed.ranks import run_ranks
from tests.distributed.test_communicators import plan_of, same_bits
from tests.driving import load_context, plan_for
from tests.emulator import EmulatedGpu
from tests.models.logprobs import KERNELS, reply_error
from tests.threads import Rank
from tests.tiers import slow_except

WIDTH = 2 * PIECE_COLUMNS + 16
MANY_ROWS = LANES // 32 // 3 + 5  # more than the lanes take at once, and enough for three ranks' two-shot sum


def join(rank, size, folder):
    gpu = Gpu() if (on_card := torch.cuda.is_available()) else EmulatedGpu()
    return connect(plan_of(size, on_card), rank, folder, gpu).pp, gpu


def rounded(x):
    """To 12 significant bits, ties to even."""
    mantissas, exponents = torch.frexp(x.double())
    return torch.ldexp((mantissas * 2**12).round(), exponents - 12).float()


def sum_of(parts):
    return rounded(functools.reduce(torch.add, rounded(parts)))


def sum_many_sizes(rank, size, group, device):
    """Large messages lie among enough small ones for the epochs to wrap while their cells are stale."""
    shapes = [(MANY_ROWS, WIDTH), *[(1, 2)] * 15, (MANY_ROWS, WIDTH), *[(2, WIDTH)] * 16, (MANY_ROWS, WIDTH), (0, 8)]
    script, wrong = random.Random(0), []
    for index, shape in enumerate(shapes):
        parts = torch.randn(size, *shape) * 10 ** (3 * torch.randn(size, *shape))
        if not same_bits(group.sum_rows(parts[rank].to(device, copy=True)), sum_of(parts)):
            wrong.append(f"sum {index}")
        if script.random() < 0.3:  # these share the buffers, and leave the lanes of a warp in different epochs
            words = torch.randint(-(2**31), 2**31, (size, script.randrange(1, 200)), dtype=torch.int32)
            wrong += [] if same_bits(group.all_gather(words[rank].to(device)), words) else [f"gather {index}"]
    return wrong


def sum_extremes(rank, group, device):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    row = torch.cat([nans, torch.tensor([torch.inf, -torch.inf, 2.0**100, 2.0**-100, 1])])[None]
    return group.sum_rows((torch.zeros_like(row) if rank else row).to(device)).cpu().tolist()[0]


def sum_and_norm(rank, size, group, gpu):
    """Gives the stream and its norm, for a large batch and for its last row alone, and what they should be."""
    parts, stream = torch.randn(size, MANY_ROWS, WIDTH), torch.randn(MANY_ROWS, WIDTH + 8)
    parts[0, :, 7], parts[1, ::2, 200] = 90_000, -30_000
    bias, weight = torch.randn(2, WIDTH)
    rank_sum = RankSum(
        SimpleNamespace(tp=group, gpu=gpu, plan=SimpleNamespace(allow_low_precision=False)), bias.to(gpu.device)
    )

    gpu.finish()
    group.agree(True)

    def delta(rows):
        return rank_sum(parts[rank, rows].to(gpu.device, copy=True), SimpleNamespace(decoding=True))

    def fused(rows):
        x = Residual(stream[rows].to(gpu.device, copy=True)[:, :WIDTH])
        y = x.next_normed(gpu, 1e-6)
        delta(rows).add_and_norm(x.values, weight.to(gpu.device), y)
        return x.values.cpu().numpy(), y.to_float().cpu().numpy()

    total = stream[:, :WIDTH] + (sum_of(parts) + bias)
    unfused = stream[-1:, :WIDTH] + evaluate(delta(slice(-1, None))).cpu()
    expected = total.numpy(), torch.rms_norm(total.double(), (WIDTH,), weight.double(), 1e-6).numpy()
    return fused(slice(None)), fused(slice(-1, None)), unfused.numpy(), expected


def take_part(rank, size, folder):
    group, gpu = join(rank, size, folder)
    torch.manual_seed(0)
    results = SimpleNamespace(
        wrong=sum_many_sizes(rank, size, group, gpu.device),
        extremes=sum_extremes(rank, group, gpu.device),
        norms=sum_and_norm(rank, size, group, gpu),
    )
    group.check()
    return results


@pytest.fixture(scope="module", params=slow_except([2, 3, 4], 3))
def ranks(request, tmp_path_factory):
    return run_ranks(request.param, take_part, request.param, tmp_path_factory.mktemp("ranks"))


def test_every_rank_gets_the_rounded_sum_whatever_came_before(ranks):
    assert [rank.wrong for rank in ranks] == [[]] * len(ranks)


def test_extremes_cross_and_leave_their_neighbours_alone(ranks):
    for rank in ranks:
        assert torch.tensor(rank.extremes[:3]).isnan().all()
        assert rank.extremes[3:] == [torch.inf, -torch.inf, 2.0**100, 2.0**-100, 1]


def test_the_exchange_adds_and_norms_alike_in_any_batch(ranks):
    for rank in ranks:
        (stream, normed), (lone_stream, lone_normed), unfused, (total, expected) = rank.norms
        assert (stream == total).all() and (unfused == total[-1:]).all()
        assert relative_error(normed, expected) < 1e-3
        assert relative_error(normed[:, 8:200], expected[:, 8:200]) < 1e-3, "beside the outliers"
        assert (lone_stream == stream[-1:]).all() and (lone_normed == normed[-1:]).all()
        assert (normed == ranks[0].norms[0][1]).all()


PROMPT, N_TOKENS = prompt_of(9), 6


def ready_driver(path, ratio, group, gpu, **options):
    """This rank's, once every rank has compiled its kernels."""
    plan = plan_for(path, gpu, rank_tp_ratio=ratio, rank_gpu_id=("0",) * len(ratio), **options)
    driver = Rank(path, load_context(path, plan, gpu, group.rank), group, Communicator.solo())
    gpu.finish()
    group.agree(True)
    return driver


def generate(rank, folder, path, ratio):
    """Gives the reply without drafts and with them, and how often the exchange made a norm."""
    group, gpu = join(rank, len(ratio), folder)
    replies, fused = [], []
    sum_and_norm = RankSum._sum_and_norm
    RankSum._sum_and_norm = lambda *args: fused.append(sum_and_norm(*args))
    for drafting in {}, {"speculative_algorithm": "mtp", "speculative_num_steps": 2}:
        driver = ready_driver(path, ratio, group, gpu, **drafting)
        replies.append(driver.generate(PROMPT, N_TOKENS, top_logprobs=3))
    group.check()
    return *replies, len(fused)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "ratio"), [("qwen35", (30, 1, 1)), ("qwen35moe", (2, 1))])
def test_a_split_that_decodes_through_the_exchange_gives_the_models_logprobs(tmp_path, case, ratio):
    path = tmp_path / "model.gguf"
    model = models.build(path=path, **models.CASES[case])
    (plain, drafted, n_fused), *others = run_ranks(len(ratio), generate, tmp_path, path, ratio)
    assert reply_error(model, PROMPT, plain) < KERNELS
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert n_fused >= (N_TOKENS - 1) * (2 * model.config.num_hidden_layers - 1)
    assert all(other == (plain, drafted, n_fused) for other in others)
