"""Every kernel of the flagship models compiles for the cards that users have, and launches within their limits."""

import pytest
import torch

from htserve.checkpoint import open_checkpoint
from htserve.distributed import Communicator
from htserve.layers.tree import Trees
from htserve.messages import Admit, Chunk, Decode, Prefill, Sampling, Step
from htserve.runtime.memory import Memory
from htserve.runtime.runner import Runner
from htserve.text.masks import MaskFactory
from tests.builders.synthetic import QWEN_27B, build_header, change_attention
from tests.driving import plan_for
from tests.emulator import CONSUMER_ARCHS, CompilingGpu
from tests.tiers import slow_except

SETTINGS = [(QWEN_27B, "f16", "mtp"), (QWEN_27B, "q8_0", "ngram"), (QWEN_27B, "q4_0", "mtp")]


@pytest.mark.parametrize("arch", slow_except(CONSUMER_ARCHS, "sm_75"))
@pytest.mark.parametrize(("shape", "kv_dtype", "drafter"), slow_except(SETTINGS, SETTINGS[0]))
def test_a_step_compiles_and_launches(tmp_path, arch, shape, kv_dtype, drafter):
    launch_steps(build_header(tmp_path / "model.gguf", shape, n_layers=4, n_vocab=1024), arch, kv_dtype, drafter)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_so_do_rings_and_heads_of_512(tmp_path, monkeypatch, arch):
    change_attention(monkeypatch, window=1024)
    path = build_header(tmp_path / "model.gguf", QWEN_27B, n_layers=4, n_vocab=1024, n_heads=12, head_dim=512)
    launch_steps(path, arch, "f16", "mtp")


@pytest.mark.slow
@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_so_does_a_tree(tmp_path, monkeypatch, arch):
    monkeypatch.setattr(Trees, "_integers", lambda self, *shape: torch.zeros(shape, dtype=torch.int32))  # see `zeroed`
    path = build_header(tmp_path / "model.gguf", QWEN_27B, n_layers=4, n_vocab=1024)
    launch_steps(path, arch, "f16", "mtp", speculative_eagle_topk=2)


def launch_steps(path, arch, kv_dtype, drafter, **options):
    gpu, options = CompilingGpu(arch), options | {"speculative_algorithm": drafter, "speculative_num_steps": 7}
    plan = plan_for(path, gpu, kv_cache_dtype=kv_dtype, **options)
    ctx = Memory(plan, plan.ranks[0], gpu).context(Communicator.solo())
    ctx.batches.window = zeroed(ctx.batches.window)
    runner = Runner(ctx, Communicator.solo(), MaskFactory(open_checkpoint(path)))
    gpu.finish()
    runner.launch(Step([Admit(0, 0, [1] * 40, 40, 0, 99, Sampling(), [], None)], Prefill([Chunk(0, 0, 40, True)])))
    for req_indices in [0], [0] * plan.max_running:
        runner.launch(Step([], Decode(req_indices, 7)))


def zeroed(window):
    """No kernel really runs, and torch indexes by the spans."""

    def with_zero_spans(*arguments):
        batch = window(*arguments)
        batch.seqs.zero_()
        return batch

    return with_zero_spans
