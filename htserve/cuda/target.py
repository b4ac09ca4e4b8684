"""What a card's architecture decides outside prelude.cuh, which hides the differences in instructions."""

import os
import re
from dataclasses import dataclass
from typing import Self

from htserve.errors import UserError
from htserve.planning.cards import MIN_CAPABILITY

ARCH_VARIABLE = "HTSERVE_KERNEL_ARCH"  # for maintainers: runs an older architecture's kernels on a newer card


@dataclass(frozen=True, order=True)
class Target:
    """The architecture that kernels are written for."""

    capability: tuple[int, int]

    @classmethod
    def named(cls, arch: str) -> Self:
        """`arch` is such as "sm_86"."""
        return cls(divmod(int(arch.removeprefix("sm_")), 10))

    def __str__(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def shared_bytes(self) -> int:
        """The most that a block takes. Data-centre cards have more, and are held to GeForce's."""
        return 1024 * (99 if self.capability >= (8, 0) else 64)

    @property
    def starts_early(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= (9, 0)


def target_for(card: Target) -> Target:
    """The card's own, unless the environment names an older one."""
    if not (arch := os.environ.get(ARCH_VARIABLE)):
        return card
    oldest = Target(MIN_CAPABILITY)
    if not (re.fullmatch(r"sm_[0-9]{2,3}", arch) and oldest <= Target.named(arch) <= card):
        raise UserError(f"{ARCH_VARIABLE} is {arch!r}. Give an architecture from {oldest} to {card}, or unset it.")
    return Target.named(arch)
