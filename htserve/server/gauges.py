"""What the driver says of a card right now, other programs' use of it included."""

import functools
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec import Struct


class Gauges(Struct, frozen=True):
    """Each is None if the card or its driver does not report it."""

    used_bytes: int | None
    utilization: float | None  # the share of the driver's last sample period in which a kernel ran
    celsius: int | None
    watts: float | None


def read_gauges(uuid: str) -> Gauges:
    """Blocks, so call it off the event loop."""

    def reading(query: Callable[[Any], Any]) -> Any:
        try:
            return query(_device(uuid))
        except pynvml.NVMLError:
            return None

    return Gauges(
        used_bytes=reading(lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).used),
        utilization=reading(lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100),
        celsius=reading(lambda device: pynvml.nvmlDeviceGetTemperature(device, pynvml.NVML_TEMPERATURE_GPU)),
        watts=reading(lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000),
    )


@functools.cache
def _device(uuid: str) -> Any:
    pynvml.nvmlInit()  # and left open, since the page asks every second
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)
