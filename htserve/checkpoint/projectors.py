"""The mmproj file, which holds a model's vision tower."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from htserve.checkpoint.header import FileHeader, TensorInfo
from htserve.checkpoint.metadata import Metadata

NAME = re.compile(r"(?i)(?!\.).*mmproj.*\.gguf")
PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # the most wanted first
TENSOR_PREFIXES = ("v.", "mm.")
AUDIO_PREFIX = "mm.a."


def is_projector(metadata: Metadata) -> bool:
    return metadata.string("general.architecture", "") == "clip"


def projector_type(metadata: Metadata) -> str:
    """A file that has an audio encoder too names each type apart."""
    return metadata.string("clip.projector_type", metadata.string("clip.vision.projector_type", ""))


def ranked(names: Iterable[PurePath], model: PurePath) -> list[Path]:
    """The mmproj files among these. Those named most like the model come first, since releases can share a shape."""

    def preference(path: PurePath) -> tuple[int, int]:
        words = [word for word in re.split(r"[-.]", path.stem.lower()) if word != "mmproj"]
        precision = next((rank for rank, name in enumerate(PRECISIONS) if name in words), len(PRECISIONS))
        stem = [word for word in words if word not in PRECISIONS]
        return -len(os.path.commonprefix([stem, re.split(r"[-.]", model.stem.lower())])), precision  # noqa: RUF071

    return sorted(sorted(Path(path) for path in names if NAME.fullmatch(path.name)), key=preference)


def is_made_for(mmproj: FileHeader, model: Metadata) -> bool:
    """Whether its tower gives rows of the model's width, which is all that either file says of the other."""
    width = model.integer(f"{model.string('general.architecture')}.embedding_length")
    return mmproj.metadata.integer("clip.vision.projection_dim", 0) == width


def vision_tensors(mmproj: FileHeader) -> list[TensorInfo]:
    return [it for it in mmproj.tensors if it.name.startswith(TENSOR_PREFIXES) and not it.name.startswith(AUDIO_PREFIX)]
