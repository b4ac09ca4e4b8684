"""Opens a rank's card and restores its weights while torch is being imported, so nothing here may import torch."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cuda.bindings import driver

from htserve.cuda.calls import checked
from htserve.cuda.virtual import CardMemory, enter_context
from htserve.errors import UserError
from htserve.hibernate.hashing import CHUNK_BYTES, chunk_hash, joined
from htserve.hibernate.manifest import Blob, Identity
from htserve.hibernate.model_files import stamp_of
from htserve.hibernate.store import Snapshot, Store
from htserve.planning.plan import Plan, RankPlan

CARD = 0  # a rank sees only its own
MAX_THREADS, SPARED_THREADS = 16, 2  # those of the rank's imports and of the front's
SWITCH_SECONDS = 0.001  # the imports never let go of the GIL, and a chunk needs it three times
PROGRESS_SECONDS = 0.1


class EarlyWeights(NamedTuple):
    """`memory` holds all of `blob`, verified."""

    blob: Blob
    memory: CardMemory
    seconds: float


class EarlyRestore:
    """Starts at once. On any trouble it leaves the card empty, and the rank's own start meets and reports it."""

    def __init__(self, plan: Plan, rank: RankPlan, hibernate_dir: Path | None) -> None:
        self._plan, self._rank, self._folder = plan, rank, hibernate_dir
        self._hashes: dict[int, bytes] = {}  # of the chunks on the card
        self._weights = ThreadPoolExecutor(1, "early").submit(self._restore)

    def result(self, progress: Callable[[float], None]) -> EarlyWeights | None:
        while wait([self._weights], PROGRESS_SECONDS).not_done:
            if self._hashes:
                progress(min(1.0, len(self._hashes) * CHUNK_BYTES / self._rank.budget.weights))
        return self._weights.result()

    def _restore(self) -> EarlyWeights | None:
        if not self._rank.card:
            return None
        with suppress(UserError, OSError, RuntimeError):  # the last is a CudaError, or a missing driver
            enter_context(CARD)
            if not (found := self._find()):
                return None
            (snapshot, blob), start = found, time.monotonic()
            memory, is_intact = CardMemory(blob.n_bytes, CARD), False
            try:
                with snapshot.open(blob) as file:
                    is_intact = self._upload(file, blob.n_bytes, memory.address) == blob.hash
            finally:
                if not is_intact:
                    memory.unmap()
            return EarlyWeights(blob, memory, time.monotonic() - start) if is_intact else None
        return None

    def _find(self) -> tuple[Snapshot, Blob] | None:
        """Only by the files' stamps, and only weights that lie wholly on the card. `Snapshotter` has the last word."""
        if not self._folder or self._plan.offloads:
            return None
        store = Store(self._folder)
        known = {(file.name, file.stamp): file for manifest in store.manifests() for file in manifest.files}
        keys = [(path.name, stamp_of(path)) for path in map(Path, self._plan.files)]
        if not known.keys() >= set(keys):
            return None
        snapshot = store.snapshot(Identity.of(self._plan, [known[key] for key in keys]))
        manifest = snapshot.manifest()
        blob = manifest.shards[self._rank.index].weights if manifest else None
        return (snapshot, blob) if blob and blob.n_bytes == self._rank.budget.weights and snapshot.holds(blob) else None

    def _upload(self, file: BinaryIO, n_bytes: int, address: int) -> str:
        """Returns the hash of what was sent. Each thread has one pinned buffer, and takes the next chunk in turn."""
        chunks = range(0, n_bytes, CHUNK_BYTES)
        starts = iter(chunks)

        def carry() -> None:
            enter_context(CARD)
            pinned = int(checked(driver.cuMemHostAlloc(CHUNK_BYTES, 0)))
            try:
                buffer = memoryview((ctypes.c_ubyte * CHUNK_BYTES).from_address(pinned))
                for start in starts:
                    staged = buffer[: n_bytes - start]
                    os.preadv(file.fileno(), [staged], start)
                    digest = chunk_hash(staged)
                    checked(driver.cuMemcpyHtoD(address + start, pinned, len(staged)))
                    self._hashes[start] = digest
            finally:
                driver.cuMemFreeHost(pinned)

        share = len(os.sched_getaffinity(0)) // self._plan.n_ranks_beside(self._rank)
        n_threads, usual_seconds = max(2, min(MAX_THREADS, share - SPARED_THREADS)), sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            with ThreadPoolExecutor(n_threads, "early") as threads:
                for carrier in [threads.submit(carry) for _ in range(n_threads)]:
                    carrier.result()
        finally:
            sys.setswitchinterval(usual_seconds)
        return joined(self._hashes[start] for start in chunks)
