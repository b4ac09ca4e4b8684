"""The models that one server runs together."""

from msgspec import Struct

from htserve.specs.drafters import AnySeparate
from htserve.specs.header import Header
from htserve.specs.model import Block, ModelSpec, Mtp
from htserve.specs.tensors import ModelName, TensorGroup
from htserve.specs.vision import Tower

AnyDraft = Mtp | AnySeparate


class Models(Struct, frozen=True):
    """By the names that tensor groups and layer shares carry. They share one page table and one slot a request."""

    target: ModelSpec
    draft: AnyDraft | None = None
    vision: Tower | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.draft.taps if self.draft else ()

    def block(self, model: ModelName, index: int) -> Block:
        return (self.draft if self.draft and model == "draft" else self.target).blocks[index]

    def groups(self, gguf: Header) -> list[TensorGroup]:
        """In the order of the forward pass, and then the tower."""
        target = self.target
        groups = [*target.groups(gguf), *(self.draft.groups(gguf, target.n_vocab) if self.draft else ())]
        groups += [self.vision.group(gguf)] if self.vision else []
        target.refuse_unclaimed(gguf, groups)
        return groups
