"""Fills a rank's weights, from its snapshot or from the model's files."""

import threading
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from htserve.cuda import Gpu
from htserve.cuda.staging import Progress
from htserve.errors import UserError
from htserve.hibernate.manifest import Blob, Damaged
from htserve.hibernate.model_files import ModelFiles
from htserve.hibernate.snapshotter import Snapshotter
from htserve.layers.quantization.gguf import load_weights
from htserve.planning.plan import Layout, Part, RankPlan
from htserve.runtime.memory import Memory

BATCH_BYTES = 512 << 20  # of an offloaded model, which the page cache may hold beside the pinned copy


class WeightLoader:
    """The part in host memory is loaded only if it was lost."""

    def __init__(self, rank: RankPlan, model: ModelFiles, memory: Memory, gpu: Gpu | None) -> None:
        self._rank, self._model, self._memory, self._gpu = rank, model, memory, gpu
        self._host_is_filled = False

    def from_snapshot(self, snapshotter: Snapshotter, blob: Blob | None, progress: Progress) -> None:
        """Raises `Damaged`, and then leaves zeros."""
        self._memory.pin()
        try:
            snapshotter.read_weights(blob, self._memory.buffer, progress)
        except Damaged:
            self._host_is_filled = False
            for tensor in self._memory.buffer.tensors:
                tensor.zero_()
            raise
        self._host_is_filled = True

    def from_model(self, progress: Progress) -> None:
        """Maps the files afresh, so that they do not stay in this process's memory."""
        self._memory.pin()
        self._memory.weights.tensor.zero_()  # a snapshot's hash covers the gaps between tensors too
        checkpoint, batches = self._model.checkpoint(), list(self._batches())
        for index, batch in enumerate(batches):
            load_weights(checkpoint, batch, self._memory.buffer, self._gpu, _part_of(progress, index, len(batches)))
            if self._rank.offload.host and not self._host_is_filled:
                checkpoint.evict(part.tensor for parts in batch.matrices.values() for part in parts)
        self._model.require_unchanged()
        self._host_is_filled = True
        threading.Thread(target=checkpoint.unmap, daemon=True).start()  # 20 GiB take a quarter of a second

    def card_part_from_model(self) -> bool:
        """If that is all that is missing, and the files allow it. A snapshot would have to be read whole."""
        if self._host_is_filled and self._rank.offload.host:
            with suppress(UserError):
                self.from_model(lambda fraction: None)
                return True
        return False

    def release_host(self) -> None:
        self._memory.pinned.release()
        self._host_is_filled &= self._memory.pinned.resident

    def _batches(self) -> Iterator[Layout]:
        layout, host = self._rank.layout, self._rank.offload.host
        matrices: dict[str, tuple[Part, ...]] = {}
        for name, parts in layout.matrices.items():
            if not (self._host_is_filled and parts[0].lies_in(host)):
                matrices[name] = parts
            if host and sum(part.n_bytes for parts in matrices.values() for part in parts) >= BATCH_BYTES:
                yield replace(layout, matrices=matrices, vectors={})
                matrices = {}
        yield replace(layout, matrices=matrices)


def _part_of(progress: Progress, index: int, n_parts: int) -> Progress:
    return lambda fraction: progress((index + fraction) / n_parts)
