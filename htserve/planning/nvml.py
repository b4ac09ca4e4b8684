"""Reads this machine's cards from NVML. A card that cannot be used or queried does not stop the others."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
from msgspec import Struct

from htserve.errors import UserError
from htserve.planning import figures
from htserve.planning.cards import KNOWN_CARDS, MIN_CAPABILITY, OLDEST_CARDS, USUAL_LINK, known_name, pick_card
from htserve.planning.driver import check_driver
from htserve.planning.plan import Card

WSL_DEVICE = Path("/dev/dxg")
USUAL_BANDWIDTH = 400e9  # of a card that neither NVML nor the table of known cards has a figure for
IDLE_GRAPHICS_BYTES = 64 * figures.MIB  # an X server takes a few MiB even of the cards that it does not draw on

log = logging.getLogger("htserve")


class Unusable(Struct, frozen=True):
    index: int
    uuid: str  # empty if even that is unknown
    why: str


def find_cards() -> list[Card]:
    """The cards that htserve can use, in the order of CUDA_VISIBLE_DEVICES if it is set. None without a driver."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise _driver_fault(error) from error
    try:
        present = [_read(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver_version = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    except pynvml.NVMLError as error:
        raise _driver_fault(error) from error
    finally:
        pynvml.nvmlShutdown()

    visible = _visible(present)
    cards = [card for card in visible if isinstance(card, Card)]
    faults = [card.why for card in visible if isinstance(card, Unusable)]
    if faults and not cards:
        raise UserError(f"{'. '.join(faults)}. Check nvidia-smi, or pass --device cpu to run without a card.")
    if cards and driver_version:
        check_driver(driver_version)
    for fault in faults:
        _warn_once(f"{fault}. It is left out.")
    return cards


def _read(index: int) -> Card | Unusable:
    uuid, label = "", f"Card {index}"
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        name = pynvml.nvmlDeviceGetName(handle).removeprefix("NVIDIA ").removeprefix("GeForce ")
        label += f" ({name})"
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        if (major, minor) < MIN_CAPABILITY:
            return Unusable(
                index, uuid, f"{label} is too old: it is sm_{major}{minor}, and htserve needs {OLDEST_CARDS}"
            )
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError_NotSupported:
            return Unusable(index, uuid, f"{label} has no memory of its own, and unified memory is not supported")
    except pynvml.NVMLError as error:
        return Unusable(index, uuid, f"{label} cannot be queried: {error}")
    rates = _bandwidth(handle, name), _slot_link(handle)
    return Card(index, uuid, name, memory.total, memory.free, *rates, headroom_bytes=_headroom_bytes(handle))


def _bandwidth(handle: object, name: str) -> float:
    n_bits = _optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    megahertz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    if n_bits and megahertz:
        return float(n_bits / 8 * 2e6 * megahertz)  # two transfers a cycle
    known = known_name(name)
    return KNOWN_CARDS[known][1] * 1e9 if known else USUAL_BANDWIDTH


def _slot_link(handle: object) -> float:
    """From the slot's generation and width. An idle card lowers its current generation, so this takes the highest."""
    generation = _optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    n_lanes = _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    return float(USUAL_LINK * 2 ** (generation - 3) * n_lanes / 16) if generation and n_lanes else USUAL_LINK


def _headroom_bytes(handle: object) -> int:
    """A laptop's card may draw for programs while another one drives the screen."""
    if WSL_DEVICE.exists():
        return figures.WSL_HEADROOM_BYTES
    drawing = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    draws = sum(process.usedGpuMemory or 0 for process in drawing) > IDLE_GRAPHICS_BYTES
    return figures.DESKTOP_HEADROOM_BYTES if draws or _optional(pynvml.nvmlDeviceGetDisplayActive, handle) else 0


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    """None where a card, a driver or a container does not offer it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _visible(present: list[Card | Unusable]) -> list[Card | Unusable]:
    """As in CUDA, the list ends at the first entry that names no card."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return present
    names, visible = [name.strip() for name in setting.split(",")], []
    for name in names:
        card = pick_card(present, name)
        if card is None or card in visible:
            break
        visible.append(card)
    is_mixed = len({card.name if isinstance(card, Card) else None for card in present}) > 1
    is_numbered = any(name.isdecimal() for name in names) and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if is_mixed and is_numbered and len(visible) < len(present):
        _warn_once(
            "CUDA_VISIBLE_DEVICES is read in nvidia-smi's order. Other programs count the fastest card first, unless "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID is set."
        )
    return visible


@functools.cache
def _warn_once(text: str) -> None:
    """The cards are read again whenever their free memory matters."""
    log.warning("%s", text)


def _driver_fault(error: Exception) -> UserError:
    return UserError(f"The NVIDIA driver cannot be queried: {error}. Check nvidia-smi, or pass --device cpu.")
