import getpass
import socket
import sys
from types import SimpleNamespace

import pytest
import torch

from htserve.check.kernels import check_kernels
from htserve.check.samples import SAMPLES
from htserve.check.speeds import measure_sums
from htserve.cli import check, main
from htserve.planning import parse_cards
from tests.tiers import slow_except

CHILD = """
import os, pathlib, sys, time
from msgspec import json
from htserve.check.findings import Finding
job, folder, index, _ = sys.argv[1:]
finding = Finding("Sums", True, job)
if (job, index) == ("links", "1"):
    {fault}
pathlib.Path(folder, index + ".jsonl").write_bytes(json.encode(finding) + b"\\n")
"""
SECRETS = [getpass.getuser(), socket.gethostname(), "GPU-0b5c1e2a-1111-2222-3333-444455556666", "10.1.2.3", "/srv/x.cu"]


@pytest.mark.parametrize("name", slow_except(list(SAMPLES), "Latent attention and experts"))
def test_sound_kernels_pass_and_a_planted_fault_fails(gpu, tmp_path, monkeypatch, name):
    arguments = name, SAMPLES[name].write(tmp_path), *parse_cards("RTX 3090"), gpu
    finding = check_kernels(*arguments)
    assert finding.ok, finding.detail

    def with_another_activation(source, name, kernel=gpu.kernel, **macros):
        return kernel(source, name, **macros | ({"GLU": "geglu"} if "GLU" in macros else {}))

    monkeypatch.setattr(gpu, "kernel", with_another_activation)
    assert not check_kernels(*arguments).ok


@pytest.mark.parametrize(("n_cards", "error"), [(2, 0), (9, 0), (9, 1)])
def test_only_a_wrong_sum_counts_as_damaged(monkeypatch, n_cards, error):
    def exact(own):
        return sum(own + rank for rank in range(n_cards)) + error

    def in_20_bits(own):
        mantissas, exponents = exact(own).frexp()
        return (4096 * mantissas).round().ldexp(exponents - 12)

    def start_sum(own):
        return lambda: own.copy_(exact(own))

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    sums = {"sum_rows": in_20_bits, "start_sum": start_sum}
    group = SimpleNamespace(rank=0, size=n_cards, agree=bool, check=lambda: None, **sums)
    assert [finding.ok for finding in measure_sums(group, torch.device("cpu"))] == [not error] * 2


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("pass", "All checks passed"),
        ("os._exit(3)", "its process ended with status 3"),
        (f"finding = Finding.failure('Sums', {' on '.join(SECRETS)!r})", "<name> on <name> on <uuid> on <address> on"),
    ],
)
def test_the_report_and_its_exit_status(monkeypatch, capsys, fault, line):
    cards = parse_cards("RTX 3090,RTX 3060")
    monkeypatch.setattr(check, "find_cards", lambda: cards)
    monkeypatch.setattr(check, "_driver", lambda: "580.65")
    monkeypatch.setattr(check, "CHILD_COMMAND", [sys.executable, "-c", CHILD.format(fault=fault)])
    monkeypatch.setattr("htserve.planning.link.LINK_COMMAND", ["echo", "3.2e9"])
    assert main(["check"]) == (fault != "pass")
    report = capsys.readouterr().out
    assert line in report and "RTX 3060" in report and "3.2 GB/s" in report
    assert not any(secret in report for secret in [*SECRETS[2:], *(card.uuid for card in cards)])
