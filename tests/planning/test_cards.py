import os
import shutil
import subprocess

import pynvml
import pytest

from htserve.errors import UserError
from htserve.planning import find_cards, parse_cards
from htserve.planning.driver import torch_cuda
from tests.planning.nvml import Device, gtx_1080, install, rtx_5090
from tests.serving import ROOT

LOST, UNSUPPORTED = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED


@pytest.fixture
def mixed(monkeypatch):
    install(monkeypatch, [Device(lanes=4), gtx_1080(), rtx_5090(generation=3, lanes=1)])


def test_bandwidth_is_the_makers_figure_and_an_old_card_is_passed_over(mixed, caplog):
    found = [(card.index, card.name, card.free_bytes >> 20, round(card.bandwidth / 1e9)) for card in find_cards()]
    assert found == [(0, "RTX 3090", 24126, 936), (2, "RTX 5090", 31957, 1792)]
    assert "Card 1 (GTX 1080) is too old" in caplog.text


@pytest.mark.parametrize(
    ("setting", "indices"), [("2,0", [2, 0]), ("GPU-22, 0", [2, 0]), ("", []), ("0,-1,2", [0]), ("GPU-", [])]
)
def test_cuda_visible_devices(mixed, monkeypatch, setting, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [card.index for card in find_cards()] == indices


@pytest.mark.parametrize(
    ("second", "setting", "order", "warns"),
    [
        (rtx_5090(), "0", "", True),
        (rtx_5090(), "0", "PCI_BUS_ID", False),
        (rtx_5090(), "GPU-00", "", False),
        (Device(), "0", "", False),
    ],
)
def test_numbers_that_other_programs_read_differently_get_a_warning(monkeypatch, caplog, second, setting, order, warns):
    install(monkeypatch, [Device(), second])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert [card.index for card in find_cards()] == [0]
    assert ("nvidia-smi's order" in caplog.text) == warns


@pytest.mark.parametrize(
    ("device", "complaint"),
    [
        (gtx_1080(), r"\(GTX 1080\) is too old: it is sm_61"),
        (Device(faults={"*": LOST}), "Card 0 cannot be queried: GPU is lost"),
        (Device("NVIDIA GB10", (12, 1), faults={"nvmlDeviceGetMemoryInfo": UNSUPPORTED}), r"\(GB10\).*unified memory"),
    ],
)
def test_an_unusable_card_alone_is_refused_by_name(monkeypatch, device, complaint):
    install(monkeypatch, [device])
    with pytest.raises(UserError, match=complaint):
        find_cards()


@pytest.mark.parametrize("function", ["*", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"])
def test_a_lost_card_does_not_stop_the_others(monkeypatch, caplog, function):
    install(monkeypatch, [Device(faults={function: LOST}), Device()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-11")
    assert [card.index for card in find_cards()] == [1] and not caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert [card.index for card in find_cards()] == [1] and "GPU is lost. It is left out" in caplog.text


def test_a_card_does_without_what_nvml_does_not_say(monkeypatch):
    optional = "MemoryBusWidth", "MaxPcieLinkGeneration", "DisplayActive", "GraphicsRunningProcesses"
    faults = {f"nvmlDeviceGet{name}": UNSUPPORTED for name in optional}
    install(monkeypatch, [Device("NVIDIA GeForce RTX 4060 Laptop GPU", faults=faults), Device("X", faults=faults)])
    found = [(card.bandwidth, card.link, card.headroom_bytes) for card in find_cards()]
    assert found == [(256e9, 12e9, 0), (400e9, 12e9, 0)]


def test_no_driver_is_no_cards_but_a_broken_one_is_said(monkeypatch):
    def failing(code):
        def init():
            raise pynvml.NVMLError(code)

        monkeypatch.setattr(pynvml, "nvmlInit", init)

    failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert find_cards() == []
    failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(UserError, match="mismatch"):
        find_cards()


@pytest.mark.parametrize(
    ("driver", "torch", "complaint"),
    [
        (12020, "12.6", r"for CUDA 12\.2, and htserve needs 12\.4"),
        (12080, "13.0", r"-m uv pip install --torch-backend cu128 torch==2\.11\.0\+cu128$"),
        (13010, None, "the CPU only.*-m pip install --force-reinstall torch$"),
        (12040, "12.8", None),
        (13000, "13.2", None),
        (13000, "12.8", None),
    ],
)
def test_a_driver_that_cannot_run_torch_gets_the_command_that_mends_it(monkeypatch, driver, torch, complaint):
    install(monkeypatch, [Device()], driver, torch)
    if complaint:
        with pytest.raises(UserError, match=complaint):
            find_cards()
    else:
        assert len(find_cards()) == 1


@pytest.mark.parametrize(
    ("cuda", "flags", "expected"),
    [
        ("12.8", [], "--torch-backend cu128 torch==2.11.0+cu128"),
        ("12.2", [], "Update it to 580"),
        ("12.2", ["--device", "cpu"], "python3 was called"),
        ("13.0", [], "python3 was called"),
    ],
)
def test_the_script_checks_the_driver_before_it_installs(tmp_path, cuda, flags, expected):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    programs = {"nvidia-smi": f"echo '| Driver Version: 1.2   CUDA Version: {cuda}  |'"}
    for name, body in (programs | {"python3": "echo python3 was called >&2; exit 1"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([tmp_path / "scripts/serve", *flags], env=environment, capture_output=True, text=True)
    assert expected in result.stderr.splitlines()[-1]


def test_torchs_cuda_is_read_without_importing_it():
    import torch

    assert torch_cuda() == torch.version.cuda


def test_cards_by_name():
    cards = parse_cards("NVIDIA GeForce RTX 5090, 3080:20480,rtx 4070 ti super,RTX3090Ti,rtx-3060")
    expected = [("RTX 5090", 32607), ("RTX 3080", 20480), ("RTX 4070 Ti Super", 16376)]
    expected += [("RTX 3090 Ti", 24564), ("RTX 3060", 12288)]
    assert [(card.name, card.total_bytes >> 20) for card in cards] == expected
    for text in ["Arc A770", "", "RTX 3080,", "RTX 3080:20GB", "RTX 3080:0", "RTX 3080:" + "9" * 5000]:
        with pytest.raises(UserError, match="--cards"):
            parse_cards(text)
    for text in ["P40", "Tesla V100", "GTX 1080 Ti", "Titan Xp"]:
        with pytest.raises(UserError, match=f"{text}, which is too old"):
            parse_cards(text)


def test_a_link_follows_the_slot_or_what_the_user_states(mixed):
    assert [card.link for card in find_cards()] == [6e9, 0.75e9]
    assert [card.link for card in parse_cards("RTX 3060, RTX 3080:20480 @ 3.5")] == [12e9, 3.5e9]
    with pytest.raises(UserError, match="the link 'x4'"):
        parse_cards("RTX 3060@x4")
