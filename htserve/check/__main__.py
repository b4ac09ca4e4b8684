"""A child of `htserve check`: python -m htserve.check {card,links} FOLDER INDEX CARDS_JSON. Writes a finding a line."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import json
from msgspec.structs import replace

from htserve.check.findings import Finding
from htserve.check.kernels import check_kernels, plan_sample
from htserve.check.samples import HYBRID, SAMPLES
from htserve.check.speeds import measure_memory, measure_sums
from htserve.cuda import Gpu
from htserve.distributed import connect
from htserve.planning.plan import Card


def check_card(folder: Path, index: int, cards: list[Card]) -> Iterator[Finding]:
    gpu = Gpu()
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    yield Finding("Kernels", True, f"built for {gpu.target}, on {gpu.n_sms} SMs; {versions}")
    for name, sample in SAMPLES.items():
        try:
            yield check_kernels(name, sample.write(_own(folder, index)), cards[index], gpu)
        except Exception as error:
            yield Finding.failure(name, f"{type(error).__name__}: {error}")
    yield measure_memory(cards[index], gpu.device)


def check_links(folder: Path, index: int, cards: list[Card]) -> Iterator[Finding]:
    """Connects as a server's stages do, which sends known values down every path."""
    gpu, plan = Gpu(), plan_sample(HYBRID.write(_own(folder, index)), cards[index])
    ranks = tuple(replace(plan.ranks[0], index=rank, card=card) for rank, card in enumerate(cards))
    group = connect(replace(plan, ranks=ranks, pipeline_parallel=True), index, folder, gpu).pp
    yield Finding("Messages", True, "sums, gathers, broadcasts and sends arrive whole")
    yield from measure_sums(group, gpu.device)


def _own(folder: Path, index: int) -> Path:
    (own := folder / str(index)).mkdir(exist_ok=True)
    return own


def main(job: str, folder: str, index: str, cards: str) -> None:
    torch.set_grad_enabled(False)
    check = {"card": check_card, "links": check_links}[job]
    with Path(folder, f"{index}.jsonl").open("wb", buffering=0) as report:
        try:
            for finding in check(Path(folder), int(index), json.decode(cards, type=list[Card])):
                report.write(json.encode(finding) + b"\n")
        except Exception as error:
            report.write(json.encode(Finding.failure("Stopped", f"{type(error).__name__}: {error}")) + b"\n")
            os._exit(1)
    os._exit(0)  # NCCL may hang as it shuts down


if __name__ == "__main__":
    main(*sys.argv[1:])
