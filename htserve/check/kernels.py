"""Takes a sample model through every path on a card and through the twins on the CPU, and compares the two."""

from pathlib import Path

import torch
from torch import Tensor

from htserve.check.findings import Finding
from htserve.checkpoint import open_checkpoint
from htserve.cuda import Gpu
from htserve.distributed import Communicator
from htserve.messages import Admit, Chunk, MapPages, Sampling
from htserve.planning import Options, make_plan
from htserve.planning.plan import Card, Plan
from htserve.runtime.model import Model
from htserve.runtime.solo import load_solo
from htserve.specs.draft import MAX_DRAFTS

PROMPT = list(range(3, 300, 3))
TILED_FROM = 64  # the tokens before go through cuBLAS
TOLERANCE = 0.01  # of a token's hidden state; rounding to fp16 makes about a tenth of it


def plan_sample(path: Path, card: Card | None) -> Plan:
    options = Options(
        device="cuda" if card else "cpu",
        gguf_kernels="htserve" if card else "twins",
        context_length=256,
        max_total_tokens=256,
        max_running_requests=1,
        speculative_algorithm="none",
    )
    return make_plan(open_checkpoint(path), [card] if card else [], options)


def check_kernels(name: str, path: Path, card: Card, gpu: Gpu) -> Finding:
    (got, tokens), (expected, expected_tokens) = _run(path, card, gpu), _run(path, None, None)
    errors = {way: float(((got[way] - rows).norm(dim=1) / rows.norm(dim=1)).max()) for way, rows in expected.items()}
    same = tokens == expected_tokens
    detail = "errors: " + ", ".join(f"{way} {error:.1e}" for way, error in errors.items())
    ok = same and all(error < TOLERANCE for error in errors.values())
    return Finding(name, ok, detail if same else f"{detail}; other tokens were sampled")


def _run(path: Path, card: Card | None, gpu: Gpu | None) -> tuple[dict[str, Tensor], list[int]]:
    """The hidden states of a prompt in two chunks and of one decode step, and the two greedy tokens."""
    plan = plan_sample(path, card)
    ctx = load_solo(open_checkpoint(path), plan, gpu)
    model, requests, n_prompt = Model(ctx, Communicator.solo()), ctx.requests, len(PROMPT)
    requests.admit(Admit(0, 0, PROMPT, n_prompt, 0, n_prompt + 8, Sampling(temperature=0.0), [], None))
    requests.map_pages(MapPages(0, 0, list(range(-(-(n_prompt + 1) // plan.page_tokens)))))
    masks = ctx.empty(1, -(-plan.target.n_vocab // 32), dtype=torch.int32).fill_(-1)

    states = {}
    for way, chunk in ("cuBLAS", Chunk(0, 0, TILED_FROM, False)), ("tiled", Chunk(0, TILED_FROM, n_prompt, True)):
        batch, ends, end_rows = ctx.batches.prefill([chunk], tiled=way == "tiled")
        hidden = model.forward(batch)
        assert hidden.final is not None
        first = model.commit(ends, hidden.of_rows(end_rows), masks, chunk.samples)
        states[way] = hidden.final.cpu()
    batch = ctx.batches.window(requests.upload([0]), requests.upload([[-1] * MAX_DRAFTS]), 0, 1)
    second = model.commit(batch, model.forward(batch), masks)
    assert second.hidden is not None
    return states | {"decode": second.hidden.cpu()}, [int(first.picks), int(second.picks)]
