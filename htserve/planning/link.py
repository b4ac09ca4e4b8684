"""Measures how fast a card reads pinned host memory. That takes a CUDA context, so it runs as a process of its own."""

import subprocess
import sys
import time
from contextlib import suppress

from msgspec.structs import replace
from platformdirs import user_cache_path

from htserve.children import child_command, child_environment
from htserve.planning.plan import Card

LINK_COMMAND = child_command(__name__)
N_BYTES, N_COPIES = 32 << 20, 6
DEADLINE_SECONDS = 60


def with_measured_link(card: Card) -> Card:
    """Measures once for a card and the slot that it is in. If that fails, the link stays an assumption."""
    path = user_cache_path("htserve") / f"link-{card.uuid}-{card.nominal_link:.0f}"
    with suppress(OSError, ValueError):
        return replace(card, link=float(path.read_bytes()), slot_link=card.nominal_link)
    try:
        rate = measure_link(card)
    except subprocess.SubprocessError:
        return card
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(rate))
    return replace(card, link=rate, slot_link=card.nominal_link)


def measure_link(card: Card) -> float:
    """In bytes a second. Raises `subprocess.SubprocessError`, with the child's `stderr`."""
    environment = child_environment(CUDA_VISIBLE_DEVICES=card.uuid)
    answer = subprocess.check_output(LINK_COMMAND, env=environment, timeout=DEADLINE_SECONDS, stderr=subprocess.PIPE)
    return float(answer)


def _measure() -> float:
    from cuda.bindings import driver

    def call(status: driver.CUresult, result: object = None) -> object:
        if status:
            sys.exit(status.name)
        return result

    call(*driver.cuInit(0))
    call(*driver.cuCtxSetCurrent(call(*driver.cuDevicePrimaryCtxRetain(0))))
    host, card = call(*driver.cuMemAllocHost(N_BYTES)), call(*driver.cuMemAlloc(N_BYTES))
    seconds = []
    for _ in range(N_COPIES):  # an idle link runs slowly at first
        start = time.perf_counter()
        call(*driver.cuMemcpyHtoD(card, host, N_BYTES))
        seconds.append(time.perf_counter() - start)
    return N_BYTES / min(seconds)


if __name__ == "__main__":
    print(_measure())
