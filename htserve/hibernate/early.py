"""Opens a rank's card and restores its weights while the rank is starting, so nothing here may import torch."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from htserve.cuda.staging import PROGRESS_SECONDS, Progress, Run
from htserve.cuda.virtual import CardMemory, enter_context
from htserve.errors import UserError
from htserve.hibernate.blobs import OpenBlob
from htserve.hibernate.hashing import CHUNK_BYTES
from htserve.hibernate.manifest import Blob, Identity
from htserve.hibernate.model_files import stamp_of
from htserve.hibernate.store import Snapshot, Store
from htserve.planning.plan import Plan, RankPlan

CARD = 0  # a rank sees only its own
SPARED_THREADS = 2  # those of the rank's imports and of the front's
SWITCH_SECONDS = 0.0002  # the imports never let go of the GIL, and a chunk needs it three times
TROUBLES = UserError, OSError, RuntimeError  # the last is a CudaError, or a missing driver


class EarlyWeights(NamedTuple):
    """The card holds all of `blob`, verified."""

    blob: Blob
    seconds: float


class _Reserved(NamedTuple):
    snapshot: Snapshot
    blob: Blob
    memory: CardMemory


class _OnCard:
    """A `Place` without a tensor."""

    card = CARD

    def __init__(self, address: int, n_bytes: int) -> None:
        self._address, self._n_bytes = address, n_bytes

    def __len__(self) -> int:
        return self._n_bytes

    def runs(self, start: int, stop: int) -> list[Run]:
        return [Run(self._address + start, min(stop, self._n_bytes) - start, is_on_card=True)]


class EarlyRestore:
    """Starts at once. It reports no trouble, which the rank's own start meets again."""

    def __init__(self, plan: Plan, rank: RankPlan, hibernate_dir: Path | None) -> None:
        self._plan, self._rank, self._folder = plan, rank, hibernate_dir
        self._share_done = 0.0
        thread = ThreadPoolExecutor(1, "early")
        self._reserved = thread.submit(self._reserve)
        self._weights = thread.submit(self._restore)

    def memory(self) -> CardMemory | None:
        """Where the weights arrive. Until `result` has returned them, it may hold anything."""
        return reserved.memory if (reserved := self._reserved.result()) else None

    def result(self, progress: Progress) -> EarlyWeights | None:
        while wait([self._weights], PROGRESS_SECONDS).not_done:
            if self._share_done:
                progress(self._share_done)
        return self._weights.result()

    def _reserve(self) -> _Reserved | None:
        if self._rank.card:
            with suppress(*TROUBLES):
                enter_context(CARD)
                if found := self._find():
                    snapshot, blob = found
                    return _Reserved(snapshot, blob, CardMemory(blob.n_bytes, CARD))
        return None

    def _restore(self) -> EarlyWeights | None:
        if reserved := self._reserved.result():
            (snapshot, blob, memory), start = reserved, time.monotonic()
            with suppress(*TROUBLES), snapshot.open(blob) as file:
                self._upload(OpenBlob(blob, file), _OnCard(memory.address, blob.n_bytes))
                return EarlyWeights(blob, time.monotonic() - start)
        return None

    def _find(self) -> tuple[Snapshot, Blob] | None:
        """Only by the files' stamps, and only weights that lie wholly on the card. `Snapshotter` has the last word."""
        if not self._folder or self._plan.offloads:
            return None
        store = Store(self._folder)
        known = store.known_files()
        keys = [(path.name, stamp_of(path)) for path in map(Path, self._plan.files)]
        if not known.keys() >= set(keys):
            return None
        snapshot = store.snapshot(Identity.of(self._plan, [known[key] for key in keys]))
        manifest = snapshot.manifest()
        blob = manifest.shards[self._rank.index].weights if manifest else None
        return (snapshot, blob) if blob and blob.n_bytes == self._rank.budget.weights and snapshot.holds(blob) else None

    def _upload(self, source: OpenBlob, target: _OnCard) -> None:
        """In whole chunks, since every call has to wait for the GIL."""
        share = len(os.sched_getaffinity(0)) // self._plan.n_ranks_beside(self._rank)
        usual_seconds = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            source.read(target, self._note, n_threads=max(2, share - SPARED_THREADS), read_bytes=CHUNK_BYTES)
        finally:
            sys.setswitchinterval(usual_seconds)

    def _note(self, share_done: float) -> None:
        self._share_done = share_done
