"""Streams device memory to and from files, hashing it on the way."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from torch import Tensor

from htserve.cuda.staging import Bytes, StagingRing, Transfer
from htserve.hibernate.hashing import CHUNK_BYTES, chunk_hash, joined
from htserve.hibernate.manifest import Blob, Damaged


class Rows(NamedTuple):
    """These rows of a uint8 matrix, as if they lay back to back."""

    pool: Tensor
    ids: Sequence[int]

    def write(self, name: str, file: BinaryIO) -> Blob:
        n_bytes = len(self.ids) * self.pool.shape[1]
        hashes: dict[int, bytes] = {}

        def store(start: int, staged: Bytes) -> None:
            hashes[start] = chunk_hash(staged)
            written = 0
            while written < len(staged):
                written += os.pwritev(file.fileno(), [staged[written:].data], start + written)

        StagingRing(self.pool.device, CHUNK_BYTES).download(
            Transfer(size, functools.partial(store, start), functools.partial(self._fetch, start))
            for start, size in _chunks(n_bytes)
        )
        return Blob(name, n_bytes, joined(hashes[start] for start in sorted(hashes)))

    def _fetch(self, start: int, staged: Tensor) -> None:
        while len(staged):
            row, column = divmod(start, self.pool.shape[1])
            piece = self.pool[self.ids[row], column : column + len(staged)]
            staged[: len(piece)].copy_(piece, non_blocking=True)
            start, staged = start + len(piece), staged[len(piece) :]


class OpenBlob(NamedTuple):
    """It stays readable even if another server prunes its snapshot."""

    blob: Blob
    file: BinaryIO

    def read(self, target: Tensor, progress: Callable[[float], None] = lambda fraction: None) -> None:
        """Fills a flat uint8 tensor with its first bytes, and verifies all of them. Raises `Damaged`."""
        name, n_bytes = self.blob.name, self.blob.n_bytes
        hashes: dict[int, bytes] = {}

        def load(start: int, staged: Bytes) -> None:
            os.preadv(self.file.fileno(), [staged.data], start)
            hashes[start] = chunk_hash(staged)

        def send(start: int, staged: Tensor) -> None:
            wanted = target[start : start + len(staged)]
            wanted.copy_(staged[: len(wanted)], non_blocking=True)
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


def _chunks(n_bytes: int) -> Iterator[tuple[int, int]]:
    for start in range(0, n_bytes, CHUNK_BYTES):
        yield start, min(CHUNK_BYTES, n_bytes - start)
