"""A real rank process around the simulated device, which starts without torch. Files in argv[1] bring on faults."""

import os
import pickle
import runpy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from htserve.errors import UserError
from htserve.hibernate.model_files import ModelFiles
from htserve.messages import LINK_TEST, Admit, Loading, MapPages
from htserve.scheduling.image import CacheImage
from tests.scheduling import simulation

FEW_PAGES = 128
SWITCHES = Path(sys.argv.pop(1))


def is_on(switch):
    return (SWITCHES / switch).exists()


class Residency:
    file_hashes = ()

    def __init__(self, rank, hibernate_dir, device):
        self.rank, self.hibernate_dir, self.model_files, self.asleep = rank, hibernate_dir, device.model_files, False
        self.device, self.n_pages = device, device.plan.n_pages
        self.key = device.plan.ranks[rank].key
        self.snapshot = hibernate_dir and hibernate_dir / f"{device.plan.target.architecture}-{self.key}.pickle"

    def boot(self):
        if not (self.snapshot and self.snapshot.exists()):
            return "cold", CacheImage()
        image, self.device.pages, self.device.slots = pickle.loads(self.snapshot.read_bytes())
        return "restored", image

    def sleep(self, image):
        assert not self.asleep
        self.asleep, self.image = True, image

    def preload(self):
        assert self.asleep
        (SWITCHES / "preloading").touch()
        while is_on("slow-preload"):
            time.sleep(0.01)

    def wake(self):
        if is_on("memory-taken") or is_on(f"memory-taken-{self.key}"):
            raise UserError("Another program holds the memory.")
        assert self.asleep
        self.model_files.require_unchanged()
        self.n_pages = FEW_PAGES if is_on("memory-short") else self.device.plan.n_pages
        self.asleep = False
        return self.image

    def park(self, image):
        if is_on("disk-full"):
            raise UserError("The disk is full.")
        if image:
            (self.hibernate_dir / "pages").write_text(str(len(image.pages)))
            draft = self.snapshot.with_suffix(".draft")
            draft.write_bytes(
                pickle.dumps((self.image if self.asleep else image, self.device.pages, self.device.slots))
            )
            draft.replace(self.snapshot)

    def hibernate(self, image):
        self.park(image)
        self.asleep, self.image = True, image


class Grammars:
    """Notes each compilation in a file. That of the grammar "slow" lasts while its switch is on."""

    def __init__(self, rank):
        self.notes, self.known = SWITCHES / f"compiled-{rank}", set()

    def compile(self, grammar):
        def work():
            while grammar == "slow" and is_on("slow-compile"):
                time.sleep(0.01)

        self.known.add(grammar)
        with self.notes.open("a") as notes:
            print(grammar, len(self.known), file=notes)
        return ThreadPoolExecutor(1).submit(work)

    def forget(self, grammar):
        self.known.remove(grammar)


class Worker(simulation.Device):
    def __init__(self, plan, rank, folder, hibernate_dir, report, restore):
        super().__init__(plan)
        if is_on("link-hangs") or is_on("link-fails") or is_on("link-passes"):
            report(Loading(rank, LINK_TEST, 0.0))
        on_sockets = os.environ.get("NCCL_SHM_DISABLE") == os.environ.get("NCCL_P2P_DISABLE") == "1"
        while is_on("link-hangs") and (not on_sockets or is_on("sockets-hang")):
            time.sleep(0.01)
        if is_on("link-fails") and not on_sockets:
            raise RuntimeError("No space left on device")
        while is_on("slow-start"):
            time.sleep(0.01)
        self.model_files, self.grammars = ModelFiles(plan.files), Grammars(rank)
        self.residency = Residency(rank, hibernate_dir, self)
        self.boot = self.residency.boot
        report(Loading(rank, "weights", 0.5))
        if any(is_on(f"bad-{name}") for name in ("file", plan.target.architecture, self.residency.key)):
            raise UserError("The file has changed.")

    def launch(self, step):
        assert not self.residency.asleep
        if is_on("bug"):
            raise KeyError("oops")
        while is_on("slow-step"):
            time.sleep(0.01)
        if is_on("deadlock") and self.residency.rank == 0:
            threading.Event().wait()
        for change in step.setup:
            if isinstance(change, MapPages):
                assert max(change.pages) < self.residency.n_pages, "that page has no memory behind it"
            if isinstance(change, Admit) and change.constraint:
                assert change.constraint.grammar in self.grammars.known, "it would compile on the step loop"
        time.sleep(0.001)
        super().launch(step)


sys.modules["htserve.runtime.worker"] = SimpleNamespace(Worker=Worker)
runpy.run_module("htserve.runtime", run_name="__main__")
