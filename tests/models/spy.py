"""Records what the engine's routers see and choose, in the test's own process or in a server's ranks."""

import pickle
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np


class RouterLog:
    """A file of the rows that went through a router: the logits of each, and its experts. Every rank appends to it."""

    def __init__(self, path):
        self.path = Path(path)

    def read(self):
        """fp32 [rows, n_experts] and int64 [rows, n_used], oldest first."""
        calls = []
        with self.path.open("rb") as file:
            while file.peek():
                calls.append(pickle.load(file))
        return [np.concatenate(column) for column in zip(*calls, strict=True)]

    @contextmanager
    def recording(self):
        """Records this process's routers. CUDA graphs are off meanwhile, since a replay would bypass the spy."""
        from htserve.layers.moe.router import Chooser, Router  # these import torch, which a server's front does without
        from htserve.runtime.runner import Runner

        choose, routing = Chooser.__call__, Router.routing

        def spy(chooser, choices, batch, logits, *others):
            choose(chooser, choices, batch, logits, *others)
            logits, experts = chooser.adjusted(logits).cpu().numpy(), choices[:, :-1, 0].long().cpu().numpy()
            live = experts[:, 0] >= 0
            with self.path.open("ab", buffering=0) as file:
                file.write(pickle.dumps((logits[live], experts[live])))

        def spy_on_routing(router, x, batch):
            """The experts' kernels keep the choices that they make to themselves, so these are made once more."""
            router(x, batch)
            return routing(router, x, batch)

        with (
            mock.patch.object(Chooser, "__call__", spy),
            mock.patch.object(Router, "routing", spy_on_routing),
            mock.patch.object(Runner, "capture"),
        ):
            yield self

    def command(self, role="front"):
        """Stands in for the `htserve` command, and starts ranks that record."""
        return [sys.executable, "-m", __spec__.name, str(self.path), role]


if __name__ == "__main__":
    log, role = RouterLog(sys.argv.pop(1)), sys.argv.pop(1)
    if role == "front":
        with mock.patch("htserve.engine.processes.RANK_COMMAND", log.command("rank")):
            runpy.run_module("htserve", run_name="__main__")
    else:
        with log.recording():
            runpy.run_module("htserve.runtime", run_name="__main__")
