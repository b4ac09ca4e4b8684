"""Real ranks' memory and residency on the CPU, a thread each, with random bytes in place of conversations."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace

from htserve.distributed import Communicator
from htserve.errors import UserError
from htserve.hibernate.model_files import ModelFiles
from htserve.messages import Notice
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from htserve.scheduling.image import CacheImage, PageImage, StateImage
from tests.driving import plan_for


class ThreadCommunicator(Communicator):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def share(self, data):
        self._board[self.rank] = data
        self._barrier.wait()
        shared = list(self._board)
        self._barrier.wait()
        return shared


class Rig:
    """Boots at once. `cards` are the ranks' keys."""

    def __init__(self, model, folder, ratio=(1,), cards=None, changes=None, **options):
        plan = plan_for(Path(model), changes=changes, **{"rank_tp_ratio": ratio} | options)
        if cards:
            plan = replace(plan, ranks=tuple(replace(r, key=key) for r, key in zip(plan.ranks, cards, strict=True)))
        self.plan, self.messages = plan, []
        self.memories = [Memory(plan, rank, None) for rank in plan.ranks]
        board, barrier = [b""] * len(plan.ranks), threading.Barrier(len(plan.ranks), timeout=60)

        def start(rank):
            group, files = ThreadCommunicator(rank, board, barrier), ModelFiles(plan.files)
            return Residency(plan, files, self.memories[rank], group, None, folder, self.messages.append)

        self._residencies = self._on_every_rank(start)
        self.boot, self.image = self._on_every_rank(lambda rank: self._residencies[rank].boot())[0]

    @property
    def log(self):
        return "\n".join(message.text for message in self.messages if isinstance(message, Notice))

    @property
    def weights(self):
        return [memory.weights.tensor.numpy().tobytes() for memory in self.memories]

    @property
    def resident(self):
        return {region.resident for m in self.memories for region in (m.weights, m.workspace, m.pages, m.slots)}

    def cache(self):
        """Each page's tokens and each state's tail with every rank's bytes for it, whatever their numbers."""
        pages = [(n.tokens, [m.page_rows[n.page].numpy().tobytes() for m in self.memories]) for n in self.image.nodes]
        slots = [(s.tail, [m.slot_rows[s.slot].numpy().tobytes() for m in self.memories]) for s in self.image.states]
        return pages, slots

    def converse(self, seed, n_pages=6, n_slots=3):
        """Scatters a chain of pages, and some states, over the pools."""
        torch.manual_seed(seed)
        pages, slots = (torch.randperm(n).tolist() for n in (self.plan.n_pages, self.plan.n_slots))
        nodes = [PageImage(i - 1 if i else None, pages[i], (seed + i,) * self.plan.page_tokens) for i in range(n_pages)]
        self.image = CacheImage(nodes, [StateImage(None, slots[i], (seed,) * (i + 1), 1) for i in range(n_slots)])
        for memory in self.memories:
            for pool, rows in (memory.page_rows, self.image.pages), (memory.slot_rows, self.image.slots):
                pool[rows] = torch.randint(256, (len(rows), pool.shape[1]), dtype=torch.uint8)
        return self.cache()

    def order(self, action):
        """Sleep, hibernate or park."""
        self._on_every_rank(lambda rank: getattr(self._residencies[rank], action)(None if rank else self.image))

    def preload(self):
        self._on_every_rank(lambda rank: self._residencies[rank].preload())

    def wake(self):
        self.image = self._on_every_rank(lambda rank: self._residencies[rank].wake())[0]

    def _on_every_rank(self, work):
        with ThreadPoolExecutor(len(self.memories)) as threads:
            results = [threads.submit(work, rank) for rank in range(len(self.memories))]
        errors = [result.exception() for result in results]
        if any(isinstance(error, UserError) for error in errors):
            assert len({str(error) for error in errors}) == 1, "the ranks disagree"
        return [result.result() for result in results]


def flip_bit(path, at=None):
    with Path(path).open("r+b") as file:
        at = file.seek(0, 2) // 2 if at is None else at
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def files_in(folder, pattern="*"):
    return sorted(folder.glob(f"snapshot-*/{pattern}"))
