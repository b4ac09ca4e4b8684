"""What the benchmarks share: a server that runs meanwhile, and the card's measured speeds."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from htserve.cli.client import Client

CEILINGS = """
import sys, torch
def speed(work, tensor):
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    work(), start.record(), [work() for _ in range(10)], end.record(), end.synchronize()
    return 10 * tensor.nbytes / start.elapsed_time(end) * 1e3
x, pinned = torch.rand(1 << 30, device="cuda"), torch.zeros(1 << 27, pin_memory=True)
print(speed(x.sum, x), speed(lambda: x[: len(pinned)].copy_(pinned), pinned), torch.cuda.get_device_name(), flush=True)
del x, pinned
if len(sys.argv) > 1:
    torch.cuda.empty_cache()
    n_bytes = torch.cuda.mem_get_info()[0] - int(float(sys.argv[1]) * 2**30)
    ballast = torch.empty(n_bytes, dtype=torch.uint8, device="cuda")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def running(command: list[str], poll_seconds: float = 0.1) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            client = Client(url, None)  # it loads certificates, which should not count as the server's time
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"This did not start: {' '.join(command)}\n{Path(log.name).read_text(errors='replace')}")
                time.sleep(poll_seconds)
            yield client
        finally:
            server.terminate()


@contextmanager
def card(free_gib: float | None) -> Iterator[tuple[float, str]]:
    """Its read bandwidth, and its description."""
    command = [sys.executable, "-c", CEILINGS, *([str(free_gib)] if free_gib else [])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        memory, link, name = holder.stdout.readline().strip().split(" ", 2)
        holder.stdout.readline()  # the ballast is taken, or the process has ended
        speeds = f"reads {float(memory) / 1e9:,.0f} GB/s, and {float(link) / 1e9:.1f} over its link"
        yield float(memory), f"an {name}, which {speeds}"


def is_healthy(url: str) -> bool:
    """The URL is plain HTTP, and loading certificates would cost each poll more than its pause."""
    try:
        return httpx.get(f"{url}/health", verify=False).is_success
    except httpx.TransportError:
        return False
