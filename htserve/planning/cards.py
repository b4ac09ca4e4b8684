"""Cards by name: the known ones, for a plan without them, and those that a flag picks."""

import re
from collections.abc import Sequence
from typing import Protocol, TypeVar

from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning.figures import MIB
from htserve.planning.plan import Card

MIN_CAPABILITY = (7, 5)
OLDEST_CARDS = "sm_75 or newer (RTX 20 series and up)"
BEFORE_TURING = re.compile(r"(gtx)?([79]\d0|10\d0)(ti)?|(quadro)?[kmpv]\d+|(gtx)?titan(v|xp?)")  # as plain names
DRIVER_SHARE = 0.02  # of a card's memory, which is never free
USUAL_LINK = 12e9  # what sixteen lanes of PCIe 3 or eight of PCIe 4 carry

# The usual MiB, and GB/s, by the maker's figures.
KNOWN_CARDS = {
    "RTX 2060": (6144, 336),
    "RTX 2060 Super": (8192, 448),
    "RTX 2070": (8192, 448),
    "RTX 2070 Super": (8192, 448),
    "RTX 2080": (8192, 448),
    "RTX 2080 Super": (8192, 496),
    "RTX 2080 Ti": (11264, 616),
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
    "RTX 3060 Laptop": (6144, 336),
    "RTX 3070 Laptop": (8192, 448),
    "RTX 3080 Laptop": (8192, 448),
    "RTX 4050 Laptop": (6141, 192),
    "RTX 4060 Laptop": (8188, 256),
    "RTX 4070 Laptop": (8188, 256),
    "RTX 4080 Laptop": (12282, 432),
    "RTX 4090 Laptop": (16376, 576),
    "RTX 5060 Laptop": (8151, 384),
    "RTX 5070 Laptop": (8151, 384),
    "RTX 5070 Ti Laptop": (12227, 672),
    "RTX 5080 Laptop": (16303, 896),
    "RTX 5090 Laptop": (24463, 896),
    "Titan RTX": (24576, 672),
    "RTX A4000": (16376, 448),
    "RTX A5000": (24564, 768),
    "RTX A6000": (49140, 768),
    "RTX PRO 6000": (97887, 1792),
    "T4": (15360, 320),
    "A100": (81920, 2039),
    "H100": (81559, 3352),
    "H200": (143771, 4800),
}


class Numbered(Protocol):
    @property
    def index(self) -> int: ...
    @property
    def uuid(self) -> str: ...


Picked = TypeVar("Picked", bound=Numbered)


def parse_cards(text: str) -> list[Card]:
    """Cards from a list such as "RTX 5090,RTX 3080:20480": each a known name, with its MiB if they are unusual.

    "RTX 3060@25" gives a card's link in GB/s.
    """
    cards = []
    for index, entry in enumerate(text.split(",")):
        card, at, link = (word.strip() for word in entry.partition("@"))
        given, colon, size = (word.strip() for word in card.partition(":"))
        name = known_name(given)
        if name is None and BEFORE_TURING.fullmatch(_plain(given)):
            raise UserError(f"--cards names the {given}, which is too old: htserve needs {OLDEST_CARDS}.")
        if name is None:
            raise UserError(f"--cards names the unknown card {given!r}. Choose from {', '.join(KNOWN_CARDS)}.")
        if colon and not (size.isdecimal() and len(size) < 8 and int(size)):
            raise UserError(f"--cards gives the {name} the size {size!r}. Give MiB, as in {name}:20480.")
        if at and not (re.fullmatch(r"\d{1,3}(\.\d+)?", link) and float(link)):
            raise UserError(f"--cards gives the {name} the link {link!r}. Give GB/s, as in {name}@25.")
        usual_mib, gigabytes_per_second = KNOWN_CARDS[name]
        mib = int(size) if colon else usual_mib  # with fewer than usual, other programs have the rest
        total, free = max(mib, usual_mib) * MIB, _idle_bytes(mib * MIB)
        rates = gigabytes_per_second * 1e9, float(link) * 1e9 if at else USUAL_LINK
        cards.append(Card(index, f"GPU-planned-{index}", name, total, free, *rates))
    return cards


def when_idle(card: Card) -> Card:
    return replace(card, free_bytes=_idle_bytes(card.total_bytes))


def _idle_bytes(total_bytes: int) -> int:
    return int(total_bytes * (1 - DRIVER_SHARE))


def pick_card(cards: Sequence[Picked], name: str) -> Picked | None:
    """The one card with this nvidia-smi index, or whose UUID starts so."""
    matches = [card for card in cards if name == str(card.index) or (name[:4] == "GPU-" and card.uuid.startswith(name))]
    return matches[0] if len(matches) == 1 else None


def known_name(name: str) -> str | None:
    return next((known for known in KNOWN_CARDS if _plain(known) == _plain(name)), None)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|gpu|[\s_-]", "", name.lower())
