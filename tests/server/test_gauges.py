from types import SimpleNamespace

import pynvml
from msgspec.structs import replace

from htserve.planning import Options, make_plan, parse_cards


def test_status_has_each_cards_gauges_or_null_for_those_that_it_lacks(front, header, monkeypatch):
    cards = [replace(card, uuid=f"GPU-{card.name}") for card in parse_cards("RTX 5090,RTX 3090")]
    monkeypatch.setattr(front.supervisor, "plan", make_plan(header(), cards, Options(rank_tp_ratio=(1, 1))))
    monkeypatch.setattr(front.ranks, "pids", (1, 2))

    def milliwatts(device):
        if "3090" in device:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 310_500

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=int(device[-4:])),
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=75),
        "nvmlDeviceGetTemperature": lambda _, sensor: 64,
        "nvmlDeviceGetPowerUsage": milliwatts,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    assert [rank["gauges"] for rank in front.http.get("/status").json()["ranks"]] == [
        {"used_bytes": 5090, "utilization": 0.75, "celsius": 64, "watts": 310.5},
        {"used_bytes": 3090, "utilization": 0.75, "celsius": 64, "watts": None},
    ]
