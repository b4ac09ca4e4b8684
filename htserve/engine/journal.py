"""What the log says of the server's life between its start and its exit."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from htserve.hibernate.store import Store
from htserve.messages import Action, Load

EVICTION_SECONDS = 60  # between two lines; a full cache evicts with every request
DONE: dict[Action, str] = {"sleep": "Went to sleep", "wake": "Woke", "hibernate": "Hibernated", "shutdown": "Parked"}

log = logging.getLogger("htserve")


class Journal:
    def __init__(self, page_tokens: int, store: Store | None) -> None:
        self._page_tokens, self._store = page_tokens, store
        self._n_evicted_pages = self._n_untold_pages = 0
        self._told_at = -math.inf

    @asynccontextmanager
    async def recording(self, action: Action) -> AsyncIterator[None]:
        """Writes nothing if the action fails, since whoever asked for it is told."""
        store = self._store if action in ("hibernate", "shutdown") else None
        if store:
            log.info("Parking in %s.", store.folder)
        before = await asyncio.to_thread(store.manifests) if store else []
        start = time.monotonic()
        yield
        log.info("%s in %.1f s.", DONE[action], time.monotonic() - start)
        kept = {manifest.identity for manifest in (await asyncio.to_thread(store.manifests) if store else [])}
        for gone in (manifest for manifest in before if manifest.identity not in kept):
            log.info("Evicted the snapshot of %s from %s.", gone.files[0].name, f"{gone.parked_at.astimezone():%F %R}")

    def follow(self, load: Load) -> None:
        self._n_untold_pages += max(load.evicted_pages - self._n_evicted_pages, 0)  # a new cache counts from 0
        self._n_evicted_pages = load.evicted_pages
        if self._n_untold_pages and time.monotonic() >= self._told_at + EVICTION_SECONDS:
            n_tokens = self._n_untold_pages * self._page_tokens
            log.info("The KV cache is full: evicted pages for %s tokens of earlier prompts.", f"{n_tokens:,}")
            self._n_untold_pages, self._told_at = 0, time.monotonic()
