"""Stands in for `python -m htserve`. Once its ranks have started, they fail if they capture a graph."""

import runpy
import sys
from unittest import mock


def run_rank():
    import torch

    from htserve.runtime.worker import Worker

    start = Worker.__init__

    def start_and_seal(*arguments):
        start(*arguments)
        torch.cuda.CUDAGraph.capture_begin = mock.Mock(side_effect=AssertionError("a capture after start-up"))

    with mock.patch.object(Worker, "__init__", start_and_seal):
        runpy.run_module("htserve.runtime", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        with mock.patch("htserve.engine.processes.RANK_COMMAND", (sys.executable, "-m", __spec__.name)):
            runpy.run_module("htserve", run_name="__main__")
    else:
        run_rank()
