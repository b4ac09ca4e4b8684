"""`htserve check`: tests the cards in child processes, and prints a report that says nothing of their owner."""

import platform
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from msgspec import json

from htserve import __version__
from htserve.check.findings import Finding
from htserve.children import child_command, child_environment
from htserve.errors import UserError
from htserve.planning import find_cards
from htserve.planning.link import measure_link
from htserve.planning.nccl import nccl_environment
from htserve.planning.nvml import WSL_DEVICE
from htserve.planning.plan import Card

CHILD_COMMAND = child_command("htserve.check")
DEADLINE_SECONDS = {"card": 300, "links": 120}  # the first compiles every kernel, perhaps on few cores


def check(flags: Namespace) -> None:
    if not (cards := find_cards()):
        raise UserError("There is no NVIDIA card to check. See whether nvidia-smi lists one.")
    system = "WSL2" if WSL_DEVICE.exists() else platform.system()
    print(f"htserve {__version__}, Python {platform.python_version()}, {system}, driver {_driver()}", flush=True)
    n_failed = 0
    for title, findings in _sections(cards):
        print(f"\n{title}")
        for finding in findings:
            print(f"  {'ok' if finding.ok else 'FAILED':8}{finding.name:30}{finding.detail}", flush=True)
            n_failed += not finding.ok
    if n_failed:
        raise UserError(f"{n_failed} of the checks failed. If the cards were idle, please send in this report.")
    print("\nAll checks passed.")


def _sections(cards: list[Card]) -> Iterator[tuple[str, list[Finding]]]:
    for card, findings in zip(cards, _run_children("card", cards), strict=True):
        memory = f"{card.free_bytes >> 20:,} of {card.total_bytes >> 20:,} MiB free"
        yield f"Card {card.index}: {card.name}, {memory}", [*findings, _check_link(card)]
    title, ranks = ("Between the cards", cards) if len(cards) > 1 else ("Two ranks that take turns on it", cards * 2)
    first, *others = _run_children("links", ranks)
    yield title, list(dict.fromkeys([*first, *(finding for own in others for finding in own if not finding.ok)]))


def _run_children(job: str, cards: list[Card]) -> list[list[Finding]]:
    """A process on each card, all at once. One that hangs or dies is a finding too."""
    deadline = time.monotonic() + DEADLINE_SECONDS[job]
    with tempfile.TemporaryDirectory(prefix="htserve-") as folder:
        children = [
            subprocess.Popen(
                [*CHILD_COMMAND, job, folder, str(index), json.encode(cards).decode()],
                env=child_environment(CUDA_VISIBLE_DEVICES=card.uuid, **nccl_environment(sockets=False)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # libraries name hosts and paths there
            )
            for index, card in enumerate(cards)
        ]
        try:
            return [_findings(child, Path(folder, f"{index}.jsonl"), deadline) for index, child in enumerate(children)]
        finally:
            for child in children:
                child.kill()


def _findings(child: subprocess.Popen[bytes], report: Path, deadline: float) -> list[Finding]:
    try:
        status = child.wait(max(0.0, deadline - time.monotonic()))
        ending = f"its process ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        ending = "its process did not finish in time"
    findings = json.Decoder(Finding).decode_lines(report.read_bytes()) if report.exists() else []
    if ending and all(finding.ok for finding in findings):
        findings.append(Finding.failure("Stopped", ending))
    return findings


def _check_link(card: Card) -> Finding:
    try:
        rate = measure_link(card)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        return Finding.failure("Link", (error.stderr or b"no answer").decode(errors="replace").splitlines()[-1])
    return Finding("Link", True, f"reads host memory at {rate / 1e9:.1f} GB/s")


def _driver() -> str:
    import pynvml

    pynvml.nvmlInit()
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    finally:
        pynvml.nvmlShutdown()
