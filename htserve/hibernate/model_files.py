"""The model's files as they were when the rank started."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from htserve.checkpoint.files import Checkpoint
from htserve.checkpoint.header import FileHeader
from htserve.checkpoint.naming import part_names
from htserve.errors import UserError
from htserve.hibernate.hashing import file_hash
from htserve.hibernate.manifest import ModelFile
from htserve.messages import Stamp


class ModelFiles:
    def __init__(self, paths: Sequence[str]) -> None:
        self._stamps = {path: stamp_of(path) for path in map(Path, paths)}
        self._headers: Sequence[FileHeader] = ()

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(str, self._stamps))

    def accept(self, stamps: Sequence[Stamp]) -> None:
        """The front has found that under these stamps the files hold the same bytes."""
        self._stamps.update(zip(self._stamps, stamps, strict=False))

    def require_unchanged(self) -> None:
        """Call it before reading them, and again after."""
        for path, stamp in self._stamps.items():
            if stamp_of(path) != stamp:
                raise changed(path)

    def checkpoint(self) -> Checkpoint:
        """With nothing mapped yet. The headers are read only once, since a large vocabulary takes 0.1 s."""
        self.require_unchanged()
        if not self._headers:
            headers = Checkpoint.from_files(self.paths).headers
            self.require_unchanged()
            self._headers = headers
        return Checkpoint(self._headers)

    def identify(self, known: Mapping[tuple[str, Stamp], ModelFile], evict: bool = False) -> tuple[ModelFile, ...]:
        """Reads only the files whose stamps are not `known`."""
        files = tuple(
            known.get((path.name, stamp)) or ModelFile(path.name, stamp, file_hash(path, evict))
            for path, stamp in self._stamps.items()
        )
        self.require_unchanged()
        return files


def changed(path: Path) -> UserError:
    return UserError(f"{path} has changed since the server started. Restart the server, or put the file back.")


def part_stamps(file: Path) -> dict[Path, Stamp]:
    """Of those parts of a model that are there."""
    stamps = {}
    for part in map(file.with_name, part_names(file.name)):
        with suppress(UserError):
            stamps[part] = stamp_of(part)
    return stamps


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"Cannot read {path} any more: {error.strerror}. Restart the server.") from None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
