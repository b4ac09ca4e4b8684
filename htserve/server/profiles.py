"""What kind of model one is, as lists of models say it."""

from typing import Literal, NamedTuple, Self

from htserve.specs import Models

Purpose = Literal["generating text", "embedding", "reranking"]


class Profile(NamedTuple):
    """The defaults stand for a file that cannot be read."""

    architecture: str = ""
    purpose: Purpose = "generating text"
    sees: bool = False

    @classmethod
    def of(cls, models: Models) -> Self:
        pooling = models.target.pooling
        purpose: Purpose = "generating text" if not pooling else "reranking" if pooling.ranks else "embedding"
        return cls(models.target.architecture, purpose, models.vision is not None)

    @property
    def chats(self) -> bool:
        return self.purpose == "generating text"
