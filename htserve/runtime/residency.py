"""Moves a rank's weights and prefix cache onto its device and off again: boot, sleep, wake and park."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from htserve.cuda import Gpu
from htserve.cuda.segments import Segments
from htserve.cuda.staging import Progress
from htserve.distributed import Communicator
from htserve.distributed.together import by_leader, together
from htserve.errors import UserError
from htserve.hibernate.early import EarlyWeights
from htserve.hibernate.manifest import Damaged, Manifest
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.snapshotter import Snapshotter
from htserve.hibernate.swap import Cache, SwappedCache, affordable
from htserve.messages import Loading, Message, Notice
from htserve.planning.host import available_host_bytes
from htserve.planning.plan import Plan
from htserve.runtime.loader import WeightLoader
from htserve.runtime.memory import Memory
from htserve.scheduling.image import CacheImage

ASLEEP_SPARE_RAM = 4 << 30  # for the swapped cache, and for whatever the card is wanted for
LEAST_WAKING_TOKENS = 4096  # with a smaller KV pool, the ranks would rather stay asleep


class Residency:
    """Every rank calls the same methods, with no request running. Only rank 0 knows the cache's image.

    A method that raises `UserError` does so on every rank, and leaves them all as they were.
    """

    def __init__(
        self,
        plan: Plan,
        model: ModelFiles,
        memory: Memory,
        comm: Communicator,
        gpu: Gpu | None,
        hibernate_dir: Path | None,
        report: Callable[[Message], None],
    ) -> None:
        self._plan, self._model, self._memory, self._comm = plan, model, memory, comm
        self._loader = WeightLoader(plan.ranks[comm.rank], model, memory, gpu)
        self._report = report
        self._snapshotter = None
        if hibernate_dir:
            report(Loading(comm.rank, "identifying the model", 0.0))
            self._snapshotter = Snapshotter(plan, comm, model, hibernate_dir)
        self._swapped: SwappedCache | None = None  # the cache, while the rank sleeps
        self._freeing: threading.Thread | None = None  # gives its host memory back after a wake

    @property
    def n_pages(self) -> int:
        """Of the KV pool, which is smaller than planned if the last wake found memory taken."""
        return len(self._memory.page_rows)

    @property
    def file_hashes(self) -> list[str]:
        return self._snapshotter.file_hashes if self._snapshotter else []

    def boot(
        self, early: EarlyWeights | None = None, image: CacheImage | None = None
    ) -> tuple[Literal["cold", "restored"], CacheImage]:
        """Fills the weights, unless they hold the snapshot's `early`, and the pools, unless they hold `image`."""
        start = time.monotonic() - (early.seconds if early else 0)
        found = self._snapshotter.find_weights() if self._snapshotter else None
        reasons = together(self._comm, lambda: self._boot_weights(found, early), str)
        n_bytes = sum(rank.layout.n_bytes for rank in self._plan.ranks)
        restored = isinstance(found, Manifest) and not any(reasons)
        verb = "Restored" if restored else "Loaded"
        self._say(f"{verb} {n_bytes / 2**30:.2f} GiB of weights in {time.monotonic() - start:.1f} s.")
        if self._plan.parking.weights and (reason := next(filter(None, reasons), None)):
            self._say(f"Cold start: {reason}.")
        return "restored" if restored else "cold", self.boot_cache() if image is None else image

    def boot_cache(self) -> CacheImage:
        """Fills the pools from the snapshot. The image says what they now hold."""
        start, snapshotter = time.monotonic(), self._snapshotter
        if not (snapshotter and (found := snapshotter.find_cache())):
            return CacheImage()
        image = self._restore_cache(lambda: closing(snapshotter.open_cache(found)))
        if image.n_tokens:
            self._say(f"Restored {image.n_tokens:,} cached tokens in {time.monotonic() - start:.1f} s.")
        return image

    def sleep(self, image: CacheImage | None) -> None:
        """Frees the device's memory. The cache waits in host memory, and the weights are not copied anywhere.

        Offloaded weights stay pinned, which makes waking quick, unless that would leave too little RAM.
        """
        if self._freeing:
            self._freeing.join()
        together(self._comm, self._require_a_way_back)
        unpins = self._plan.offloads and by_leader(self._comm, lambda: available_host_bytes() < ASLEEP_SPARE_RAM, bool)
        if unpins:
            together(self._comm, self._loader.release_host)
        kept = by_leader(self._comm, lambda: image and affordable(image, self._plan), CacheImage)
        try:
            together(self._comm, lambda: self._hold(SwappedCache.in_memory(self._cache(kept))))
        except UserError as error:
            self._hold(None)
            if not unpins:
                raise UserError(f"Cannot copy the prefix cache to host memory: {error}.") from None
            kept = CacheImage()  # without its offloaded weights, the rank cannot stay awake
            self._hold(SwappedCache.in_memory(self._cache(kept)))
        if image and kept != image:
            self._say(f"Host memory is short, so {kept.n_tokens:,} of {image.n_tokens:,} cached tokens are kept.")
        self._release()

    def preload(self) -> None:
        """The slow part of a wake, in no more memory than the device's weights. So it pins nothing."""
        if all(together(self._comm, lambda: self._memory.pinned.resident, bool)):
            try:
                together(self._comm, self._memory.weights.acquire)
                together(self._comm, self._reload_weights)
            except UserError:
                self._release()
                raise

    def wake(self) -> CacheImage:
        """The image says what the pools now hold: pages and slots come back under other numbers."""
        swapped, was_pinned = self._swapped, self._memory.pinned.resident
        assert swapped
        is_preloaded = self._memory.weights.resident
        try:
            together(self._comm, self._memory.require_ram_for_all_ranks)
            together(self._comm, self._memory.acquire)
            self._acquire_pages()
            image = self._restore_cache(lambda: nullcontext(swapped))  # first, or unmapping the model would slow it
            if not is_preloaded:
                together(self._comm, self._reload_weights)
        except UserError:
            self._restore_pinning(was_pinned)
            self._release()
            raise
        self._swapped = None
        self._freeing = threading.Thread(target=swapped.close, daemon=True)  # 0.15 s a GiB, which no reply waits for
        self._freeing.start()
        if self.n_pages < self._plan.n_pages:
            held, planned = (
                n * self._plan.n_pools * self._plan.page_tokens for n in (self.n_pages, self._plan.n_pages)
            )
            self._say(
                f"Another program has taken memory, so the KV cache holds {held:,} of {planned:,} tokens until the "
                f"next wake. {image.n_tokens:,} of {swapped.image.n_tokens:,} cached tokens are kept."
            )
        return image

    def hibernate(self, image: CacheImage | None) -> None:
        """Parks, then sleeps. The cache and the offloaded weights wait in the snapshot."""
        self._hold(self._park(image))
        self._loader.release_host()
        self._release()

    def park(self, image: CacheImage | None) -> None:
        """Writes a snapshot, awake or asleep, and stays as it is."""
        self._park(image).close()

    def _park(self, image: CacheImage | None) -> SwappedCache:
        assert self._snapshotter
        weights = self._memory.buffer
        if not self._swapped:
            return self._snapshotter.park(weights, self._cache(by_leader(self._comm, lambda: image, CacheImage)))
        at_hand, was_pinned = None, self._memory.pinned.resident
        try:
            if self._plan.parking.weights and not self._snapshotter.parked_weights():
                with suppress(UserError, OSError):  # with the card taken, the conversations are still worth parking
                    self._memory.weights.acquire()
                    self._loader.from_model(lambda fraction: None)
                    at_hand = weights
            return self._snapshotter.park(at_hand, self._swapped)
        finally:
            self._restore_pinning(was_pinned)
            self._memory.release()

    # Weights

    def _boot_weights(self, found: Manifest | str | None, early: EarlyWeights | None) -> str | None:
        """Returns why a snapshot was not used."""
        if self._snapshotter and isinstance(found, Manifest):
            try:
                blob = found.shards[self._comm.rank].weights
                if not (early and early.blob == blob):
                    self._loader.from_snapshot(self._snapshotter, blob, self._progress("restoring weights"))
                return None
            except Damaged as damage:
                found = str(damage)
        self._loader.from_model(self._progress("loading weights"))
        return found if isinstance(found, str) else None

    def _require_a_way_back(self) -> None:
        if not (self._snapshotter and self._snapshotter.parked_weights()):
            try:
                self._model.require_unchanged()
            except UserError as error:
                raise UserError(f"The server stays awake, since it could not wake again: {error}") from None

    def _reload_weights(self) -> None:
        if self._loader.card_part_from_model():
            return
        if self._snapshotter and (blob := self._snapshotter.parked_weights()):
            try:
                self._loader.from_snapshot(self._snapshotter, blob, lambda fraction: None)
                return
            except Damaged as damage:
                self._report(Notice(f"Waking from the model file: {damage}."))
        self._loader.from_model(lambda fraction: None)

    def _restore_pinning(self, was_pinned: bool) -> None:
        """A rank that stays asleep gives back the RAM that loading took."""
        if not was_pinned:
            self._loader.release_host()

    def _progress(self, stage: str) -> Progress:
        reported = -1.0

        def report(fraction: float) -> None:
            nonlocal reported
            if fraction >= reported + 0.02:
                reported = fraction
                self._report(Loading(self._comm.rank, stage, fraction))

        return report

    # The cache

    def _acquire_pages(self) -> None:
        """All of them, or as many as the fullest card has room for. What it shows as free may not all be had."""
        n_pages = self._plan.n_pages
        while True:
            try:
                together(self._comm, partial(self._memory.acquire_pages, n_pages))
                return
            except UserError:
                together(self._comm, self._memory.pages.release)
                n_pages = min(n_pages * 15 // 16, *together(self._comm, self._memory.n_affordable_pages, int))
                if n_pages * self._plan.page_tokens < LEAST_WAKING_TOKENS:
                    raise

    def _cache(self, image: CacheImage) -> Cache:
        own = image.of(self._comm.rank)
        return Cache(
            image,
            Segments.of_rows(self._memory.page_rows, own.pages),
            Segments.of_rows(self._memory.slot_rows, own.slots),
        )

    def _restore_cache(self, open_swapped: Callable[[], AbstractContextManager[SwappedCache]]) -> CacheImage:
        """A prefix is of use only if every rank has its share, so one rank's trouble empties the cache."""

        def restore() -> CacheImage | None:
            with open_swapped() as swapped:
                image = swapped.restore(self._comm.rank, self._memory.page_rows, self._memory.slot_rows)
            return image if self._comm.rank < self._plan.n_pools else None

        try:
            return CacheImage.joined(together(self._comm, restore, CacheImage)[: self._plan.n_pools])
        except UserError as error:
            self._say(f"The cached conversations are dropped: {error}.")
            return CacheImage()

    def _hold(self, swapped: SwappedCache | None) -> None:
        if self._swapped:
            self._swapped.close()
        self._swapped = swapped

    def _release(self) -> None:
        """Returns once every card is free."""
        self._comm.flush()
        together(self._comm, self._memory.release)

    def _say(self, text: str) -> None:
        if self._comm.rank == 0:
            self._report(Notice(text))
