"""One file an architecture, named as GGUF names it. Each has a `read` that turns a header into a `ModelSpec`."""

import importlib
import pkgutil

from htserve.errors import UserError
from htserve.specs import Header, ModelSpec
from htserve.specs.drafters import KINDS, AnySeparate
from htserve.specs.drafters.separate import require_same_tokens
from htserve.specs.ollama import take_or_refuse_ollamas
from htserve.specs.unread import refuse_unread_keys

# A hyphen in an architecture's name is an underscore in its file's.
ARCHITECTURES = {module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(__path__)}


def read_model(gguf: Header) -> ModelSpec:
    if "target_layers" in gguf:
        raise UserError(
            f"{gguf.metadata.source} is a drafter. Name its model, and it as --speculative-draft-model-path."
        )
    take_or_refuse_ollamas(gguf)
    if gguf.architecture not in ARCHITECTURES:
        raise UserError(
            f"{gguf.metadata.source} has the architecture {gguf.architecture!r}, which htserve does not run. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    spec: ModelSpec = importlib.import_module(f"{__name__}.{ARCHITECTURES[gguf.architecture]}").read(gguf)
    refuse_unread_keys(gguf)
    return spec


def read_drafter(gguf: Header, target: ModelSpec) -> AnySeparate | None:
    """Of the model `gguf`, if it has a separate one. One that was made for another model is refused."""
    if not (own := gguf.drafter):
        return None
    require_same_tokens(own, gguf)
    draft = next(kind for kind in KINDS if kind.recognizes(own)).read(own, target, read_model)
    refuse_unread_keys(own)
    return draft
