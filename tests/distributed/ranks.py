"""Runs a function as several ranks, each a real process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def run_ranks(size, function, *args):
    """The results of `function(rank, *args)`, which lives in an importable module."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["htserve.distributed"])  # torch is imported once for all tests
    with ProcessPoolExecutor(size, context) as processes:
        try:
            results = [processes.submit(function, rank, *args) for rank in range(size)]
            return [result.result(timeout=120) for result in results]
        finally:
            for process in processes._processes.values():
                process.kill()
