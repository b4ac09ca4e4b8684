"""A rank's share of the prefix cache while it is swapped out: in a snapshot's files, or in host memory."""

import os
from contextlib import ExitStack
from typing import NamedTuple, Self

from torch import Tensor

from htserve.cuda.segments import Segments
from htserve.hibernate.blobs import OpenBlob, write_blob
from htserve.hibernate.manifest import Damaged
from htserve.hibernate.windows import Rewindowing
from htserve.planning.figures import SLEEPER_RAM_SHARE
from htserve.planning.host import available_host_bytes
from htserve.planning.plan import Plan
from htserve.scheduling.image import CacheImage


class Cache(NamedTuple):
    """The prefix cache where it is in use."""

    image: CacheImage
    pages: Segments
    slots: Segments


class SwappedCache(NamedTuple):
    """Row i of `pages` is the page of node i in the rank's tree, and `slots` alike."""

    image: CacheImage
    pages: OpenBlob
    slots: OpenBlob
    rewindowing: Rewindowing | None = None  # if the slots were parked under another draft depth

    @classmethod
    def in_memory(cls, cache: Cache) -> Self:
        """Files with no name: their memory returns to the system as soon as they are closed."""
        with ExitStack() as on_failure:
            blobs = []
            for rows in cache.pages, cache.slots:
                file = on_failure.enter_context(os.fdopen(os.memfd_create("htserve-cache"), "r+b"))
                blobs.append(OpenBlob(write_blob(rows, "the copy in host memory", file), file))
            on_failure.pop_all()
        return cls(cache.image, blobs[0], blobs[1])

    def restore(self, rank: int, pages: Tensor, slots: Tensor) -> CacheImage:
        """Fills the first rows of the pools with as much as they hold, and says what is where. Raises `Damaged`."""
        image = self.image.of(rank).fitted(len(pages), len(slots))
        pages, slots = pages[: len(image.nodes)].view(-1), slots[: len(image.states)]
        try:
            self.pages.read(Segments([pages], pages.device))
            if self.rewindowing:
                return self.rewindowing.read(self.slots, slots, image)
            self.slots.read(Segments([slots.view(-1)], slots.device))
        except Damaged:
            pages.zero_()  # a NaN would survive being masked
            slots.zero_()
            raise
        return image

    def close(self) -> None:
        self.pages.file.close()
        self.slots.file.close()


def affordable(image: CacheImage, plan: Plan) -> CacheImage:
    """The most valuable part of the cache that host memory can take for all ranks. Pools can be larger than RAM."""
    trees = [(image.of(rank.index), rank) for rank in plan.ranks]
    needed = sum(len(tree.nodes) * rank.page_bytes + len(tree.states) * rank.slot_bytes for tree, rank in trees)
    share = min(1.0, SLEEPER_RAM_SHARE * available_host_bytes() / max(needed, 1))
    return image.with_each(
        lambda it: CacheImage(it.nodes[: int(share * len(it.nodes))], it.states[: int(share * len(it.states))])
    )
