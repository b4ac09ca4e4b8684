"""What the headers alone say of a library's model. Unlike a plan, that converts nothing and measures no link."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from htserve.checkpoint import Checkpoint, open_checkpoint
from htserve.checkpoint.shelves import as_gguf, pooling_type_of
from htserve.hibernate.model_files import part_stamps
from htserve.hibernate.store import Store
from htserve.messages import Stamp
from htserve.models import read_model
from htserve.planning.companions import possible_companions, with_companions
from htserve.server.catalog import Offer
from htserve.server.profiles import Profile
from htserve.specs import Header, Models
from htserve.specs.pooling import RANK
from htserve.specs.towers import read_tower

Stamps = dict[Path, Stamp]


class Survey(NamedTuple):
    nearby: Stamps  # of the model's files, and of all that might join them
    stamps: Stamps  # of those that do
    profile: Profile


def survey(offer: Offer, store: Store | None, earlier: Survey | None) -> Survey:
    """Reads no header unless a file has changed since the earlier one."""
    nearby = _stamps([offer.file, *possible_companions(offer.file, offer.recipe.options)])
    if earlier and earlier.nearby == nearby:
        return earlier
    if offer.file.suffix == ".safetensors":
        profile = Profile(purpose="reranking" if pooling_type_of(offer.file) == RANK else "embedding")
        return Survey(nearby, part_stamps(offer.file), profile)
    with suppress(Exception):  # planning meets the same fault, and reports it
        gguf = Header(checkpoint := checkpoint_of(offer, store))
        target = read_model(gguf)
        models = Models(target, vision=None if target.pooling else read_tower(gguf))
        return Survey(nearby, _stamps(checkpoint.files), Profile.of(models))
    return Survey(nearby, nearby, Profile())


def checkpoint_of(offer: Offer, store: Store | None) -> Checkpoint:
    return with_companions(open_checkpoint(as_gguf(offer.file)), offer.recipe.options, store.splits if store else None)


def _stamps(files: Iterable[Path]) -> Stamps:
    return {part: stamp for file in files for part, stamp in part_stamps(file).items()}
