"""Chooses the files that join a model's own: a drafter, and the mmproj file with which it reads images."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.choosing import COMPANION
from htserve.checkpoint.header import read_header
from htserve.checkpoint.naming import projectors_beside, sidecar_folders
from htserve.checkpoint.projectors import is_made_for
from htserve.errors import UserError
from htserve.models import read_model
from htserve.planning.drafting import with_drafter
from htserve.planning.options import NO_MMPROJ, Options
from htserve.specs import Header, Models
from htserve.specs.towers import read_tower


def with_companions(
    checkpoint: Checkpoint, options: Options, is_parked: Callable[[Sequence[Path]], object] | None = None
) -> Checkpoint:
    """A snapshot belongs to a set of files, so none is taken unasked that would cost the conversations parked now."""
    if read_model(Header(checkpoint)).pooling:  # it neither drafts nor sees, though its chatting kin's files may fit it
        return checkpoint
    seeing = _with_tower(checkpoint, options)
    projector, notes = seeing.projector, seeing.notes[len(checkpoint.notes) :]
    extra = [projector.path] if projector else []
    chosen = with_drafter(checkpoint, options, is_parked and (lambda its: is_parked(its) or is_parked([*its, *extra])))
    if not projector:
        return chosen.with_notes(*notes)
    if not options.mmproj and is_parked and is_parked(chosen.files) and not is_parked([*chosen.files, *extra]):
        advice = "Naming it with --mmproj uses it, and drops them."
        return chosen.with_notes(f"{projector.path.name} is not used: conversations are parked without it. {advice}")
    return chosen.with_projector(projector)


def possible_companions(model: Path, options: Options) -> list[Path]:
    """Every file that the choice may depend on, by its name alone."""
    named = options.speculative_draft_model_path, options.mmproj
    files = [Path(path).absolute() for path in named if path and path != NO_MMPROJ]
    for folder in sidecar_folders(model):
        with suppress(OSError), os.scandir(folder) as entries:
            files += [folder / it.name for it in entries if it.name.endswith(".gguf") and COMPANION.search(it.name)]
    return files


def _with_tower(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """Adds the file that the options name, or else the first beside the model that is of use."""
    if options.mmproj == NO_MMPROJ:
        return checkpoint
    if options.mmproj:
        return checkpoint.with_projector(read_header(Path(options.mmproj).absolute()))
    notes = []
    for file in projectors_beside(checkpoint.files[0]):
        try:
            if is_made_for(header := read_header(file), checkpoint.metadata):
                gguf = Header(joined := checkpoint.with_projector(header))
                Models(read_model(gguf), vision=read_tower(gguf)).groups(gguf)
                return joined
        except UserError as error:
            notes.append(f"{file.name!r} is not used. {error}")
    return checkpoint.with_notes(*notes[:1])
