"""Holds the server to the model that it started with, through sleeps and through new ranks."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from htserve.errors import UserError
from htserve.hibernate.hashing import CHUNK_BYTES, chunk_hash, joined, read_chunk
from htserve.hibernate.manifest import Identity, ModelFile
from htserve.hibernate.model_files import changed, stamp_of
from htserve.hibernate.store import Store
from htserve.messages import Stamp
from htserve.planning.plan import Plan


class PinnedModel:
    """A file's stamp shows cheaply that nothing has happened to it. Once something has, its hash decides."""

    def __init__(self, plan: Plan, store: Store | None) -> None:
        self._evicts, self._store = plan.offloads, store
        self._first = {path: stamp_of(path) for path in map(Path, plan.files)}
        self._latest = dict(self._first)
        self._reported: dict[tuple[Path, Stamp], str] = {}  # by the ranks
        self._hashes: dict[tuple[Path, Stamp], asyncio.Task[str | None]] = {}

    @property
    def stamps(self) -> list[Stamp]:
        """The latest under which the files are known to hold the model."""
        return list(self._latest.values())

    def start_hashing(self, reported: Sequence[str]) -> None:
        """In the background, unless the ranks have done it. By the time it is needed, the bytes may be others."""
        self._reported.update(zip(self._first.items(), reported, strict=False))
        for path, stamp in self._first.items():
            self._hashing(path, stamp)

    def require_untouched(self) -> None:
        """Since the last `verify`."""
        for path, stamp in self._latest.items():
            if stamp_of(path) != stamp:
                raise changed(path)

    async def verify(self) -> None:
        """Raises `UserError` unless the files hold the model. Reads those that have been touched, once."""
        for path, first in self._first.items():
            if (stamp := stamp_of(path)) != self._latest[path]:
                expected = stamp.n_bytes == first.n_bytes and await self._hash(path, first)
                if not expected or await self._hash(path, stamp) != expected:
                    raise changed(path)
                self._latest[path] = stamp

    async def is_parked(self, plan: Plan) -> bool:
        """Whether a snapshot has every rank's weights, so that waking needs no model file."""
        if not self._store:
            return False
        files = [
            ModelFile(path.name, stamp, await self._hash(path, stamp) or "") for path, stamp in self._first.items()
        ]
        return await asyncio.to_thread(self._store.has_weights, Identity.of(plan, files))

    async def _hash(self, path: Path, stamp: Stamp) -> str | None:
        return await asyncio.shield(self._hashing(path, stamp))

    def _hashing(self, path: Path, stamp: Stamp) -> asyncio.Task[str | None]:
        """One that found nothing is started again, since a network share may fail only for a moment."""
        task = self._hashes.get((path, stamp))
        if task is None or (task.done() and task.result() is None):
            task = self._hashes[path, stamp] = asyncio.create_task(self._find_hash(path, stamp))
        return task

    async def _find_hash(self, path: Path, stamp: Stamp) -> str | None:
        """None if the file loses that stamp first. Reads a chunk at a time, so that an exit need not wait."""
        if reported := self._reported.get((path, stamp)):
            return reported
        try:
            known = await asyncio.to_thread(self._store.known_files) if self._store else {}
            if file := known.get((path.name, stamp)):
                return file.hash
            starts = range(0, stamp.n_bytes, CHUNK_BYTES)
            evict = self._evicts
            return joined([await asyncio.to_thread(_hash_chunk, path, stamp, start, evict) for start in starts])
        except (OSError, UserError):
            return None


def _hash_chunk(path: Path, stamp: Stamp, start: int, evict: bool) -> bytes:
    with path.open("rb") as file:
        chunk = read_chunk(file, start, evict)
    if stamp_of(path) != stamp:
        raise changed(path)
    return chunk_hash(chunk)
