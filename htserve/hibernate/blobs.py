"""Streams device memory to and from files, hashing it on the way."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from torch import Tensor

from htserve.cuda.segments import Segments
from htserve.cuda.staging import Bytes, StagingRing, Transfer
from htserve.hibernate.hashing import CHUNK_BYTES, chunk_hash, joined
from htserve.hibernate.manifest import Blob, Damaged


def write_blob(source: Segments, name: str, file: BinaryIO) -> Blob:
    hashes: dict[int, bytes] = {}

    def fetch(start: int, staged: Tensor) -> None:
        for piece, place in _beside(source, start, staged):
            place.copy_(piece, non_blocking=True)

    def store(start: int, staged: Bytes) -> None:
        hashes[start] = chunk_hash(staged)
        written = 0
        while written < len(staged):
            written += os.pwritev(file.fileno(), [staged[written:].data], start + written)

    StagingRing(source.device, CHUNK_BYTES).download(
        Transfer(size, functools.partial(store, start), functools.partial(fetch, start))
        for start, size in _chunks(len(source))
    )
    return Blob(name, len(source), joined(hashes[start] for start in sorted(hashes)))


class OpenBlob(NamedTuple):
    """It stays readable even if another server prunes its snapshot."""

    blob: Blob
    file: BinaryIO

    def read(
        self, target: Segments, progress: Callable[[float], None] = lambda fraction: None, evict: bool = False
    ) -> None:
        """Fills `target` with its first bytes, and verifies all of them. Raises `Damaged`.

        With `evict`, it leaves nothing of itself in the page cache.
        """
        name, n_bytes = self.blob.name, self.blob.n_bytes
        hashes: dict[int, bytes] = {}

        def load(start: int, staged: Bytes) -> None:
            os.preadv(self.file.fileno(), [staged.data], start)
            if evict:
                os.posix_fadvise(self.file.fileno(), start, len(staged), os.POSIX_FADV_DONTNEED)
            hashes[start] = chunk_hash(staged)

        def send(start: int, staged: Tensor) -> None:
            for piece, place in _beside(target, start, staged):
                piece.copy_(place, non_blocking=True)
            progress(start / n_bytes)

        try:
            if not len(target) <= os.fstat(self.file.fileno()).st_size == n_bytes:
                raise Damaged(f"{name} has the wrong size")
            StagingRing(target.device, CHUNK_BYTES).upload(
                Transfer(size, functools.partial(load, start), functools.partial(send, start))
                for start, size in _chunks(n_bytes)
            )
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
        if joined(hashes[start] for start in sorted(hashes)) != self.blob.hash:
            raise Damaged(f"{name} is damaged")

    def write(self, name: str, file: BinaryIO) -> Blob:
        self.file.seek(0)
        shutil.copyfileobj(self.file, file, CHUNK_BYTES)
        return Blob(name, self.blob.n_bytes, self.blob.hash)


def _beside(segments: Segments, start: int, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The pieces from `start` on, each with its place in `staged`."""
    for piece in segments.pieces(start, start + len(staged)):
        yield piece, staged[: len(piece)]
        staged = staged[len(piece) :]


def _chunks(n_bytes: int) -> Iterator[tuple[int, int]]:
    for start in range(0, n_bytes, CHUNK_BYTES):
        yield start, min(CHUNK_BYTES, n_bytes - start)
