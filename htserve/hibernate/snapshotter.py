"""The ranks' snapshot: finds it, reads this rank's files, and writes a new one with all ranks at once."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from types import NoneType
from typing import Any

from msgspec import DecodeError, msgpack

from htserve.cuda.segments import Segments
from htserve.cuda.staging import Progress
from htserve.distributed import Communicator
from htserve.distributed.together import by_leader, by_rank, together
from htserve.errors import UserError
from htserve.hibernate.blobs import OpenBlob, write_blob
from htserve.hibernate.manifest import Blob, Damaged, Identity, Manifest, ModelFile, Shard, cache_layout
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.store import Snapshot, Store
from htserve.hibernate.swap import Cache, SwappedCache
from htserve.hibernate.windows import Rewindowing, parked_plan
from htserve.planning.plan import Plan
from htserve.scheduling.image import CacheImage
from htserve.specs.caches import CACHE_VERSION


class Snapshotter:
    """Every rank calls the constructor, `park` and both `find`s together. The rest is a rank's own business.

    Each host has a folder with its own ranks' files, and a manifest of them all that its first rank writes.
    """

    def __init__(self, plan: Plan, comm: Communicator, model: ModelFiles, folder: Path) -> None:
        self._plan, self._comm, self._store = plan, comm, Store(folder, plan.parking.budget_bytes)
        self._card = plan.ranks[comm.rank].key
        self._first = next(rank.index for rank in plan.ranks if rank.node == plan.ranks[comm.rank].node)
        self._files: tuple[ModelFile, ...] = self._by_first(lambda: self._identify(model), tuple[ModelFile, ...])
        self._identity = Identity.of(plan, self._files)
        self._snapshot = self._store.snapshot(self._identity)
        self._bad_weights: Blob | None = None

    @property
    def file_hashes(self) -> list[str]:
        return [file.hash for file in self._files]

    def find_weights(self) -> Manifest | str:
        """The snapshot for this plan, or why there is none. Rank 0 looks, since another server may be parking."""
        found: Manifest | str = by_leader(self._comm, self._look, Manifest | str)
        return found

    def find_cache(self) -> Manifest | None:
        """The snapshot to take conversations from. They outlast the weights' arrangement, so it may be another."""
        found: Manifest | None = by_leader(self._comm, self._look_for_cache, Manifest | None)
        return found

    def parked_weights(self) -> Blob | None:
        """This rank's, if the folder has them at this moment and they are not known to be damaged."""
        manifest = self._look()
        blob = None if isinstance(manifest, str) else manifest.shards[self._comm.rank].weights
        return blob if blob and blob != self._bad_weights and self._snapshot.holds(blob) else None

    def read_weights(self, blob: Blob | None, weights: Segments, progress: Progress) -> None:
        """Raises `Damaged`, and then the next `park` writes them again."""
        if blob is None:
            raise Damaged("the snapshot holds conversations, but no weights")
        try:
            with self._snapshot.open(blob) as file:
                OpenBlob(blob, file).read(weights, progress, evict=self._plan.offloads)
        except Damaged:
            self._bad_weights = blob
            raise

    def open_cache(self, manifest: Manifest) -> SwappedCache:
        """Raises `Damaged`."""
        if misfit := self._cache_misfit(manifest):
            raise Damaged(misfit)
        snapshot = self._store.snapshot(manifest.identity)
        if self._first:  # this host has its own copy of the tree
            own = snapshot.manifest()
            if not own or own.shards[self._first].pages != manifest.shards[self._first].pages:
                raise Damaged(f"node {self._plan.ranks[self._first].node} lacks its part of the snapshot")
            manifest = own
        try:
            image = msgpack.decode(snapshot.read(manifest.tree), type=CacheImage)
        except (OSError, DecodeError) as error:
            raise Damaged(f"{manifest.tree.name} cannot be read ({error})") from None
        index, parked = self._comm.rank, parked_plan(self._plan, manifest.cache_layout)
        swapped = _open(snapshot, image, manifest.shards[index])
        if parked and parked is not self._plan:
            return swapped._replace(rewindowing=Rewindowing(self._plan, self._plan.ranks[index], parked.ranks[index]))
        return swapped

    def park(self, weights: Segments | None, cache: Cache | SwappedCache) -> SwappedCache:
        """Publishes a snapshot and returns the cache as it lies there, or raises `UserError` and changes nothing."""
        opened: list[SwappedCache] = []

        def write_shard() -> Shard:
            parked = self.parked_weights()
            if not parked and weights is not None and self._plan.parking.weights:
                parked = self._write("weights", weights)
            shard = Shard(self._card, parked, self._write("pages", cache.pages), self._write("slots", cache.slots))
            opened.append(_open(self._snapshot, cache.image, shard))  # while the lock keeps others from pruning it
            return shard

        try:
            with ExitStack() as lock:
                self._by_first(lambda: lock.enter_context(self._store.writing(self._snapshot)))
                shards = together(self._comm, write_shard, Shard)
                self._by_first(lambda: self._publish(shards, cache.image))
        except (UserError, OSError) as error:
            for swapped in opened:
                swapped.close()
            raise UserError(
                f"Cannot park in {self._store.folder}: {error}. What was parked before is intact."
            ) from None
        return opened[0]

    def _by_first(self, work: Callable[[], object], kind: Any = NoneType) -> Any:
        return by_rank(self._comm, self._first, work, kind)

    def _identify(self, model: ModelFiles) -> tuple[ModelFile, ...]:
        self._store.prepare()
        return model.identify(self._store.known_files(), self._plan.offloads)

    def _look(self) -> Manifest | str:
        try:
            manifest = self._snapshot.manifest()
        except Damaged as damage:
            return str(damage)
        if manifest and manifest.identity == self._identity:
            return manifest
        others = [other.identity for other in self._store.manifests() if other.identity != self._identity]
        if not others:
            return f"nothing is parked in {self._store.folder}"
        nearest = max(
            others, key=lambda other: (other.model == self._identity.model, other.cards == self._identity.cards)
        )
        return self._identity.difference(nearest)

    def _look_for_cache(self) -> Manifest | None:
        """The newest that fits, or else the newest that does not, so that the user hears why."""
        ours = self._identity.model, self._identity.cards
        related = [found for found in self._store.manifests() if (found.identity.model, found.identity.cards) == ours]
        related.sort(key=lambda found: bool(self._cache_misfit(found)))
        return next((found for found in related if found.n_tokens), None)

    def _cache_misfit(self, manifest: Manifest) -> str | None:
        if manifest.cache_version != CACHE_VERSION:
            return "they were parked by a version of htserve whose cache holds other values"
        if not parked_plan(self._plan, manifest.cache_layout):
            return "they were parked with another split, cache type, drafter or RoPE scaling"
        return None

    def _write(self, kind: str, source: Segments | OpenBlob) -> Blob:
        if isinstance(source, OpenBlob) and self._snapshot.holds(source.blob):
            return source.blob  # parked again without having woken
        with self._snapshot.create(self._card, kind) as (name, file):
            return source.write(name, file) if isinstance(source, OpenBlob) else write_blob(source, name, file)

    def _publish(self, shards: list[Shard], image: CacheImage) -> None:
        image = image.with_each(lambda tree: tree.fitted(len(tree.nodes), len(tree.states)))
        self._snapshot.publish(
            Manifest(
                version=1,
                parked_at=datetime.now(UTC),
                identity=self._identity,
                files=self._files,
                shards=tuple(shards),
                split=self._plan.sharing,
                cache_version=CACHE_VERSION,
                cache_layout=cache_layout(self._plan),
                n_tokens=image.n_tokens,
                tree=self._snapshot.write("prefixes", "tree", msgpack.encode(image)),
            )
        )


def _open(snapshot: Snapshot, image: CacheImage, shard: Shard) -> SwappedCache:
    with ExitStack() as on_failure:
        pages, slots = (OpenBlob(it, on_failure.enter_context(snapshot.open(it))) for it in (shard.pages, shard.slots))
        on_failure.pop_all()
    return SwappedCache(image, pages, slots)
