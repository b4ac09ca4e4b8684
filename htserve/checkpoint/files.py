"""One model out of its files: the parts of a split file, perhaps an MTP sidecar or a drafter, and an mmproj file."""

import copy
import ctypes
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from htserve.checkpoint.blocks import row_bytes
from htserve.checkpoint.header import FileHeader, TensorInfo, read_header
from htserve.checkpoint.metadata import Metadata
from htserve.checkpoint.naming import SIDECAR_PREFIX, files_beside, part_names
from htserve.checkpoint.projectors import TENSOR_PREFIXES, is_projector, vision_tensors
from htserve.checkpoint.scales import attach_scales
from htserve.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MTP_TENSOR = ".nextn.eh_proj.weight"
DRAFTER_PREFIX = "draft."  # of a separate drafter's tensors, among the model's
UNMAP_BYTES = 64 << 20  # at once, since every other thread's mmap and munmap wait meanwhile


class Checkpoint:
    def __init__(self, headers: Sequence[FileHeader], notes: Sequence[str] = ()) -> None:
        """`headers` are the model's parts in order, then a sidecar's or a drafter's, then an mmproj file's."""
        self.headers = tuple(headers)
        self.files = tuple(header.path for header in headers)
        self.metadata = headers[0].metadata
        self.notes = tuple(notes)  # what the user should hear of how the files were chosen
        self._maps: dict[Path, mmap.mmap] = {}

        n_parts = _n_parts(self.metadata)
        tensors = [tensor for header in headers[:n_parts] for tensor in header.tensors]
        self.drafter: Checkpoint | None = None  # its file as if it were alone
        self.projector: FileHeader | None = None
        for other in headers[n_parts:]:
            if is_projector(other.metadata):  # it replaces a tower that the model's file bundles, as Ollama's do
                self.projector = other
                tensors = [it for it in tensors if not it.name.startswith(TENSOR_PREFIXES)] + vision_tensors(other)
            elif is_sidecar(other):  # it repeats the embedding and the head, which the trunk's stand in for
                tensors += [tensor for tensor in other.tensors if tensor.name.startswith("blk.")]
            else:
                self.drafter = self._of([other])
                tensors += [replace(tensor, name=DRAFTER_PREFIX + tensor.name) for tensor in other.tensors]
        self.tensors: dict[str, TensorInfo] = {tensor.name: tensor for tensor in tensors}
        if len(self.tensors) < len(tensors):
            raise UserError(f"{self.files[0]} is damaged: two tensors have one name. Download it again.")
        self.tensors = attach_scales(self.tensors)

    @classmethod
    def from_files(cls, files: Sequence[str | Path]) -> Self:
        """Opens exactly the `files` of another Checkpoint, and looks for no others."""
        return cls([read_header(Path(file)) for file in files])

    def with_drafter(self, header: FileHeader, *notes: str) -> "Checkpoint":
        """In place of any sidecar. It may be a sidecar itself."""
        parts = self.headers[: _n_parts(self.metadata)]
        if _n_parts(header.metadata) > 1:
            raise UserError(f"{header.path} is split into parts, which a drafter may not be. Merge them.")
        if is_sidecar(header) and not _continues(header, self.metadata):
            raise UserError(f"{header.path} is the MTP layer of a model of another shape or vocabulary.")
        extra = [] if is_sidecar(header) and any(map(holds_mtp, parts)) else [header]
        return self._of([*parts, *extra, *filter(None, [self.projector])], notes)

    def with_projector(self, header: FileHeader) -> "Checkpoint":
        if not is_projector(header.metadata):
            raise UserError(f"{header.path} is not an mmproj file. Name the one that was published with the model.")
        return self._of([*self.headers, header], self.notes)

    def with_notes(self, *notes: str) -> "Checkpoint":
        return self._of(self.headers, tuple(dict.fromkeys([*self.notes, *notes])))

    @property
    def has_mtp(self) -> bool:
        return any(name.endswith(MTP_TENSOR) and not name.startswith(DRAFTER_PREFIX) for name in self.tensors)

    def _of(self, headers: Sequence[FileHeader], notes: Sequence[str] = ()) -> "Checkpoint":
        """Other files from the same place."""
        other = copy.copy(self)
        Checkpoint.__init__(other, headers, notes)
        return other

    def data(self, name: str) -> "NDArray[np.uint8]":
        """The tensor's bytes, mapped read-only, in its own shape but with the last dimension in bytes."""
        tensor = self.tensors[name]
        flat = self._bytes(tensor.file, tensor.offset, tensor.n_bytes)
        return flat.reshape(*tensor.shape[:-1], row_bytes(tensor.type, tensor.shape[-1]))

    def scales(self, name: str) -> "NDArray[np.float32]":
        """What multiplies the tensor's weights: one factor, or one for each of its matrices."""
        import numpy as np

        if scale := self.tensors[name].scale:
            return self._bytes(scale.file, scale.offset, scale.n_bytes).view(np.float32)
        return np.ones(1, np.float32)

    def evict(self, names: Iterable[str]) -> None:
        """Drops tensors that `data` has given from the page cache."""
        for tensor in map(self.tensors.__getitem__, names):
            start = tensor.offset // mmap.PAGESIZE * mmap.PAGESIZE
            self._maps[tensor.file].madvise(mmap.MADV_DONTNEED, start, tensor.offset + tensor.n_bytes - start)
            with tensor.file.open("rb") as file:
                os.posix_fadvise(file.fileno(), tensor.offset, tensor.n_bytes, os.POSIX_FADV_DONTNEED)

    def unmap(self) -> None:
        """Takes the files' pages out of this process, but not out of the page cache. Other threads run meanwhile."""
        import numpy as np

        madvise = ctypes.CDLL(None).madvise  # unlike the mapping's own method, it lets go of the GIL
        for mapping in self._maps.values():
            for start in range(0, len(mapping), UNMAP_BYTES):
                pages = np.frombuffer(mapping, np.uint8)[start : start + UNMAP_BYTES]
                madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), mmap.MADV_DONTNEED)
        self._maps.clear()

    def _bytes(self, file: Path, offset: int, n_bytes: int) -> "NDArray[np.uint8]":
        import numpy as np

        if file not in self._maps:
            with file.open("rb") as opened:
                self._maps[file] = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._maps[file], np.uint8, n_bytes, offset)


Check = Callable[[Checkpoint], object]  # raises `UserError` for a model that is of no use


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens a file or any part of a split one, with the best matching sidecar if it has no MTP layer of its own."""
    parts = _read_parts(read_header(path.absolute()))  # not resolved: the hub's cache links names to nameless blobs
    return Checkpoint(*with_sidecar(parts, files_beside(parts[0].path, [SIDECAR_PREFIX]), read_header))


def with_sidecar(
    parts: list[FileHeader], candidates: Iterable[Path], read: Callable[[Path], FileHeader]
) -> tuple[list[FileHeader], list[str]]:
    """Adds the first candidate that holds the MTP layer which the parts lack. Also returns notes on that choice."""
    if any(map(holds_mtp, parts)):
        return parts, []
    notes = []
    for candidate in candidates:
        try:
            sidecar = read(candidate)
            if _continues(sidecar, parts[0].metadata):
                return [*parts, sidecar], [f"The MTP layer comes from {candidate.name}."]
            if holds_mtp(sidecar):  # or else it may be a drafter
                notes.append(f"{candidate.name} is not this model's MTP layer, and is not used.")
        except UserError as error:
            notes.append(f"{candidate.name!r} is not used. {error}")
    return parts, notes


def _n_parts(metadata: Metadata) -> int:
    return max(1, metadata.integer("split.count", 1))  # a merged file says 0


def _read_parts(given: FileHeader) -> list[FileHeader]:
    n_parts = _n_parts(given.metadata)
    if n_parts == 1:
        return [given]
    paths = [given.path.with_name(name) for name in part_names(given.path.name)]
    if len(paths) != n_parts:
        raise UserError(
            f"{given.path} is one of {n_parts} parts, but is not named so. "
            f"Give the parts their names back: NAME-00001-of-{n_parts:05}.gguf and so on."
        )
    if missing := [path.name for path in paths if not path.exists()]:
        raise UserError(
            f"{missing[0]} is missing: {len(missing)} of the model's {n_parts} parts are not in {given.path.parent}. "
            "Put all parts in one folder."
        )
    parts = [given if path == given.path else read_header(path) for path in paths]
    n_tensors = sum(len(part.tensors) for part in parts)
    for number, part in enumerate(parts):
        stated = [part.metadata.integer(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if stated != [number, n_parts, n_tensors]:
            raise UserError(f"{part.path} and the parts beside it are not of one file. Download them all again.")
    return parts


def holds_mtp(header: FileHeader) -> bool:
    return any(tensor.name.endswith(MTP_TENSOR) for tensor in header.tensors)


def is_sidecar(header: FileHeader) -> bool:
    return holds_mtp(header) and not any(tensor.name.startswith("blk.0.") for tensor in header.tensors)


def _continues(sidecar: FileHeader, trunk: Metadata) -> bool:
    """Whether the sidecar's block is the one after the trunk's last, in a model of the same shape and vocabulary."""
    architecture = trunk.string("general.architecture")
    ours = f"{architecture}."
    n_layers = trunk.integer(ours + "block_count") - trunk.integer(ours + "nextn_predict_layers", 0)
    shape = ["embedding_length", "feed_forward_length", "expert_count", "attention.head_count"]
    keys = ["general.architecture", "tokenizer.ggml.tokens", *(ours + key for key in shape)]
    blocks = {tensor.name.split(".")[1] for tensor in sidecar.tensors if tensor.name.startswith("blk.")}
    return (
        holds_mtp(sidecar)
        and blocks == {str(n_layers)}
        and all(key in sidecar.metadata and sidecar.metadata.raw(key) == trunk.raw(key) for key in keys if key in trunk)
    )
