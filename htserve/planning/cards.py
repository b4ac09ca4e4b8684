"""The cards in this machine, as NVML reports them, and cards named by hand for a plan without them."""

import os
import re
from collections.abc import Sequence

from htserve.errors import UserError
from htserve.planning.figures import MIB
from htserve.planning.plan import Card

MIN_CAPABILITY = (8, 0)
DRIVER_SHARE = 0.02  # of a card's memory, which is never free
USUAL_LINK = 12e9  # what sixteen lanes of PCIe 3 or eight of PCIe 4 carry

# The usual MiB, and GB/s, by the maker's figures.
KNOWN_CARDS = {
    "RTX 3060": (12288, 360),
    "RTX 3060 Ti": (8192, 448),
    "RTX 3070": (8192, 448),
    "RTX 3070 Ti": (8192, 608),
    "RTX 3080": (10240, 760),
    "RTX 3080 Ti": (12288, 912),
    "RTX 3090": (24576, 936),
    "RTX 3090 Ti": (24564, 1008),
    "RTX 4060": (8188, 272),
    "RTX 4060 Ti": (16380, 288),
    "RTX 4070": (12282, 504),
    "RTX 4070 Super": (12282, 504),
    "RTX 4070 Ti": (12282, 504),
    "RTX 4070 Ti Super": (16376, 672),
    "RTX 4080": (16376, 717),
    "RTX 4080 Super": (16376, 736),
    "RTX 4090": (24564, 1008),
    "RTX 5060": (8151, 448),
    "RTX 5060 Ti": (16311, 448),
    "RTX 5070": (12227, 672),
    "RTX 5070 Ti": (16303, 896),
    "RTX 5080": (16303, 960),
    "RTX 5090": (32607, 1792),
    "RTX A4000": (16376, 448),
    "RTX A5000": (24564, 768),
    "RTX A6000": (49140, 768),
    "RTX PRO 6000": (97887, 1792),
    "A100": (81920, 2039),
    "H100": (81559, 3352),
    "H200": (143771, 4800),
}


def find_cards() -> list[Card]:
    """The cards that htserve can use, in the order of CUDA_VISIBLE_DEVICES if it is set. None without a driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise _driver_fault(error) from error
    try:
        capabilities = dict(map(_read_card, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError as error:
        raise _driver_fault(error) from error
    finally:
        pynvml.nvmlShutdown()

    visible = _visible(list(capabilities), os.environ.get("CUDA_VISIBLE_DEVICES"))
    usable = [card for card in visible if capabilities[card] >= MIN_CAPABILITY]
    if visible and not usable:  # beside a newer card, an old one is there for the display
        major, minor = capabilities[visible[0]]
        raise UserError(
            f"The {visible[0].name} is sm_{major}{minor}, and htserve needs sm_80 or newer (RTX 30 series and up). "
            "Pass --device cpu to run without it."
        )
    return usable


def parse_cards(text: str) -> list[Card]:
    """Cards from a list such as "RTX 5090,RTX 3080:20480": each a known name, with its MiB if they are unusual.

    "RTX 3060@25" gives a card's link in GB/s.
    """
    names = {_plain(name): name for name in KNOWN_CARDS}
    cards = []
    for index, entry in enumerate(text.split(",")):
        card, at, link = (word.strip() for word in entry.partition("@"))
        given, colon, size = (word.strip() for word in card.partition(":"))
        name = names.get(_plain(given))
        if name is None:
            raise UserError(f"--cards names the unknown card {given!r}. Choose from {', '.join(KNOWN_CARDS)}.")
        if colon and not (size.isdecimal() and len(size) < 8 and int(size)):
            raise UserError(f"--cards gives the {name} the size {size!r}. Give MiB, as in {name}:20480.")
        if at and not (re.fullmatch(r"\d{1,3}(\.\d+)?", link) and float(link)):
            raise UserError(f"--cards gives the {name} the link {link!r}. Give GB/s, as in {name}@25.")
        usual_mib, gigabytes_per_second = KNOWN_CARDS[name]
        total = (int(size) if colon else usual_mib) * MIB
        free = int(total * (1 - DRIVER_SHARE))
        rates = gigabytes_per_second * 1e9, float(link) * 1e9 if at else USUAL_LINK
        cards.append(Card(index, f"GPU-planned-{index}", name, total, free, *rates))
    return cards


def pick_card(cards: Sequence[Card], name: str) -> Card | None:
    """The one card with this nvidia-smi index, or whose UUID starts so."""
    matches = [card for card in cards if name == str(card.index) or (name[:4] == "GPU-" and card.uuid.startswith(name))]
    return matches[0] if len(matches) == 1 else None


def _read_card(index: int) -> tuple[Card, tuple[int, int]]:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    bus_bytes = pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8
    transfers = 2e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)  # two for each cycle of its MHz
    name = pynvml.nvmlDeviceGetName(handle).removeprefix("NVIDIA ").removeprefix("GeForce ")
    card = Card(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        name,
        memory.total,
        memory.free,
        bus_bytes * transfers,
        _nominal_link(handle),
    )
    return card, tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))


def _nominal_link(handle: object) -> float:
    """From the slot's generation and width. An idle card lowers its current generation, so this takes the highest."""
    import pynvml

    try:
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        n_lanes = pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle)
    except pynvml.NVMLError_NotSupported:
        return USUAL_LINK
    return float(USUAL_LINK * 2 ** (generation - 3) * n_lanes / 16) or USUAL_LINK


def _visible(cards: list[Card], setting: str | None) -> list[Card]:
    """As in CUDA, the list ends at the first entry that names no card."""
    if setting is None:
        return cards
    visible = []
    for name in setting.split(","):
        card = pick_card(cards, name.strip())
        if card is None or card in visible:
            break
        visible.append(card)
    return visible


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())


def _driver_fault(error: Exception) -> UserError:
    return UserError(f"The NVIDIA driver cannot be queried: {error}. Check nvidia-smi, or pass --device cpu.")
