"""Streams device memory to and from files, hashing it on the way."""

import os
import shutil
from typing import BinaryIO, NamedTuple

from htserve.cuda.staging import Place, Progress, StagingBuffer, stream
from htserve.hibernate.hashing import CHUNK_BYTES, chunk_hash, chunk_hasher, joined
from htserve.hibernate.manifest import Blob, Damaged

READ_BYTES = 1 << 20  # so few that they are hashed from the core's cache


def write_blob(source: Place, name: str, file: BinaryIO) -> Blob:
    starts = range(0, len(source), CHUNK_BYTES)
    hashes: dict[int, bytes] = {}

    def store(buffer: StagingBuffer, start: int) -> None:
        chunk = buffer.memory[: min(CHUNK_BYTES, len(source) - start)]
        buffer.fetch(source.runs(start, start + len(chunk)))
        hashes[start] = chunk_hash(chunk)
        written = 0
        while written < len(chunk):
            written += os.pwritev(file.fileno(), [chunk[written:]], start + written)

    stream(source.card, starts, store, CHUNK_BYTES)
    return Blob(name, len(source), joined(hashes[start] for start in starts))


class OpenBlob(NamedTuple):
    """It stays readable even if another server prunes its snapshot."""

    blob: Blob
    file: BinaryIO

    def read(
        self,
        target: Place,
        progress: Progress = lambda fraction: None,
        evict: bool = False,
        n_threads: int | None = None,
        read_bytes: int = READ_BYTES,
    ) -> None:
        """Fills `target` with its first bytes, and verifies all of them. Raises `Damaged`.

        With `evict`, it leaves nothing of itself in the page cache.
        """
        name, n_bytes, descriptor = self.blob.name, self.blob.n_bytes, self.file.fileno()
        starts = range(0, n_bytes, CHUNK_BYTES)
        hashes: dict[int, bytes] = {}

        def load(buffer: StagingBuffer, start: int) -> None:
            hasher, chunk = chunk_hasher(), buffer.memory[: min(CHUNK_BYTES, n_bytes - start)]
            for offset in range(0, len(chunk), read_bytes):
                part = chunk[offset : offset + read_bytes]
                os.preadv(descriptor, [part], start + offset)
                hasher.update(part)
            hashes[start] = hasher.digest()
            buffer.send(target.runs(start, start + len(chunk)))
            if evict:
                os.posix_fadvise(descriptor, start, len(chunk), os.POSIX_FADV_DONTNEED)

        try:
            if not len(target) <= os.fstat(descriptor).st_size == n_bytes:
                raise Damaged(f"{name} has the wrong size")
            stream(target.card, starts, load, CHUNK_BYTES, progress, n_threads)
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
        if joined(hashes[start] for start in starts) != self.blob.hash:
            raise Damaged(f"{name} is damaged")

    def write(self, name: str, file: BinaryIO) -> Blob:
        self.file.seek(0)
        shutil.copyfileobj(self.file, file, CHUNK_BYTES)
        return Blob(name, self.blob.n_bytes, self.blob.hash)
