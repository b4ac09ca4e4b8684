"""The keys under an architecture's name, checked for range as they are read."""

import math

from htserve.checkpoint import Metadata
from htserve.errors import UserError


class Hyperparameters:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.architecture = metadata.string("general.architecture")

    def __contains__(self, key: str) -> bool:
        return self.full(key) in self.metadata

    def full(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 31) -> int:
        value = self.metadata.integer(self.full(key), default)
        if not least <= value <= most:
            raise self.damaged(f"{self.full(key)} is {value:,}")
        return value

    def amount(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive number or, where `zero` says that files write it for "unset", zero."""
        value = self.metadata.number(self.full(key), default)
        if not (0 < value < math.inf or (zero and value == 0)):
            raise self.damaged(f"{self.full(key)} is {value}")
        return value

    def boolean(self, key: str, default: bool) -> bool:
        return self.metadata.boolean(self.full(key), default)

    def string(self, key: str, default: str) -> str:
        return self.metadata.string(self.full(key), default)

    def damaged(self, fault: str) -> UserError:
        return UserError(f"{self.metadata.source} is damaged: {fault}. Download or convert the model again.")

    def unsupported(self, feature: str) -> UserError:
        return UserError(
            f"{self.metadata.source} is a {self.architecture} model with {feature}, which htserve does not run. "
            "Use another model; docs/models.md lists those that work."
        )
