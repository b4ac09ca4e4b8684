"""What the log says of the server's life between its start and its exit."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from htserve.hibernate.store import Store
from htserve.messages import Action, Load

EVICTION_SECONDS = 60  # between two lines; a full cache evicts with every request
DONE: dict[Action, str] = {
    "sleep": "Went to sleep",
    "discard": "Freed its cards",
    "preload": "Loaded its weights",
    "wake": "Woke",
    "hibernate": "Hibernated",
    "shutdown": "Parked",
}


class ModelLog(logging.LoggerAdapter[logging.Logger]):
    """Each line starts with its model's name in a library, and with its replica's number if there are several."""

    def __init__(self, name: str | None = None, replica: int | None = None) -> None:
        super().__init__(logging.getLogger("htserve"))
        self.replica = replica
        labels = [label for label in (name, replica is not None and f"replica {replica}") if label]
        self._prefix = f"[{', '.join(labels)}] " if labels else ""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        super().log(level, f"%s{msg}", self._prefix, *args, **kwargs)


class Journal:
    def __init__(self, page_tokens: int, store: Store | None, log: ModelLog) -> None:
        self._page_tokens, self._store, self._log = page_tokens, store, log
        self._n_evicted_pages = self._n_untold_pages = 0
        self._told_at = -math.inf

    @asynccontextmanager
    async def recording(self, action: Action) -> AsyncIterator[None]:
        """Writes nothing if the action fails, since whoever asked for it is told."""
        store = self._store if action in ("hibernate", "shutdown") else None
        if store:
            self._log.info("Parking in %s.", store.folder)
        before = await asyncio.to_thread(store.manifests) if store else []
        start = time.monotonic()
        yield
        self._log.info("%s in %.1f s.", DONE[action], time.monotonic() - start)
        kept = {manifest.identity for manifest in (await asyncio.to_thread(store.manifests) if store else [])}
        for gone in (manifest for manifest in before if manifest.identity not in kept):
            self._log.info(
                "Evicted the snapshot of %s from %s.", gone.files[0].name, f"{gone.parked_at.astimezone():%F %R}"
            )

    def follow(self, load: Load) -> None:
        self._n_untold_pages += max(load.evicted_pages - self._n_evicted_pages, 0)  # a new cache counts from 0
        self._n_evicted_pages = load.evicted_pages
        if self._n_untold_pages and time.monotonic() >= self._told_at + EVICTION_SECONDS:
            n_tokens = self._n_untold_pages * self._page_tokens
            self._log.info("The KV cache is full: evicted pages for %s tokens of earlier prompts.", f"{n_tokens:,}")
            self._n_untold_pages, self._told_at = 0, time.monotonic()
