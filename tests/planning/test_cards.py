from types import SimpleNamespace

import pynvml
import pytest

from htserve.errors import UserError
from htserve.planning import find_cards, parse_cards

DEVICES = [
    {"name": "NVIDIA GeForce RTX 3090", "uuid": "GPU-aa11", "capability": (8, 6), "bits": 384, "mhz": 9751},
    {"name": "NVIDIA GeForce GTX 1080", "uuid": "GPU-bb22", "capability": (6, 1), "bits": 256, "mhz": 5005},
    {"name": "NVIDIA GeForce RTX 5090", "uuid": "GPU-ab33", "capability": (12, 0), "bits": 512, "mhz": 14001},
]


@pytest.fixture
def driver(monkeypatch):
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": DEVICES.__len__,
        "nvmlDeviceGetHandleByIndex": DEVICES.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=100, free=70),
        "nvmlDeviceGetMemoryBusWidth": lambda device: device["bits"],
        "nvmlDeviceGetMaxClockInfo": lambda device, _: device["mhz"],
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda _: 4,
        "nvmlDeviceGetCurrPcieLinkWidth": lambda _: 4,
        "nvmlDeviceGetName": lambda device: device["name"],
        "nvmlDeviceGetUUID": lambda device: device["uuid"],
        "nvmlDeviceGetCudaComputeCapability": lambda device: device["capability"],
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_bandwidth_is_the_makers_figure_and_an_old_card_is_passed_over(driver):
    found = [(card.index, card.name, card.free_bytes, round(card.bandwidth / 1e9)) for card in find_cards()]
    assert found == [(0, "RTX 3090", 70, 936), (2, "RTX 5090", 70, 1792)]


@pytest.mark.parametrize(
    ("setting", "indices"), [("2,0", [2, 0]), ("GPU-ab, 0", [2, 0]), ("", []), ("0,-1,2", [0]), ("GPU-a", [])]
)
def test_cuda_visible_devices(driver, monkeypatch, setting, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [card.index for card in find_cards()] == indices


def test_an_old_card_alone_is_refused_by_name(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(UserError, match="GTX 1080 is sm_61"):
        find_cards()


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


def test_cards_by_name():
    cards = parse_cards("NVIDIA GeForce RTX 5090, 3080:20480,rtx 4070 ti super,RTX3090Ti,rtx-3060")
    expected = [("RTX 5090", 32607), ("RTX 3080", 20480), ("RTX 4070 Ti Super", 16376)]
    expected += [("RTX 3090 Ti", 24564), ("RTX 3060", 12288)]
    assert [(card.name, card.total_bytes >> 20) for card in cards] == expected
    for text in ["GTX 1080", "", "RTX 3080,", "RTX 3080:20GB", "RTX 3080:0", "RTX 3080:" + "9" * 5000]:
        with pytest.raises(UserError, match="--cards"):
            parse_cards(text)


def test_a_link_follows_the_slot_or_what_the_user_states(driver):
    assert {card.link for card in find_cards()} == {6e9}
    assert [card.link for card in parse_cards("RTX 3060, RTX 3080:20480 @ 3.5")] == [12e9, 3.5e9]
    with pytest.raises(UserError, match="the link 'x4'"):
        parse_cards("RTX 3060@x4")
