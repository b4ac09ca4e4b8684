"""Starts a real `htserve serve` for an end-to-end test.

with serving(model, "--rank-tp-ratio", "2,1", "--device", "cpu") as server:
    httpx.post(f"{server.url}/v1/completions", json={"prompt": [1, 2, 3]})
"""

import itertools
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
HTSERVE = [sys.executable, "-m", "htserve"]
START_SECONDS, STOP_SECONDS = 600, 120  # to catch a hang, on however slow a machine


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        """All that it has printed so far."""
        return self.log_file.read_text(errors="replace")

    def wait_for(self, pattern):
        """The first match of `pattern` in the log, once there is one."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            alive = self.process.poll() is None
            if match := re.search(pattern, self.log):
                return match
            assert alive and time.monotonic() < deadline, f"the server never printed {pattern!r}:\n{self.log}"
            time.sleep(0.1)

    def stop(self):
        """A clean shutdown, which parks if the server has a folder for it. Returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(STOP_SECONDS)
        finally:
            self.process.kill()


@contextmanager
def running(model, *flags, env=None, command=HTSERVE):
    """Yields a `Server` that has only just been started."""
    command = [*command, "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def serving(model, *flags, env=None, ready=True, command=HTSERVE):
    """Yields a `Server` on a free loopback port: once it is ready, or with `ready=False` once it listens."""
    with running(model, *flags, env=env, command=command) as server:
        server.url = server.wait_for(r"is ready at (\S+) " if ready else r"Listening on (\S+)\n")[1]
        yield server


def cluster():
    """The flags and the environment that both nodes of a new cluster on loopback share."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    return ("--nnodes", 2, "--dist-init-addr", address), os.environ | {"HTSERVE_CLUSTER_KEY": secrets.token_hex()}


@contextmanager
def serving_on_two_nodes(model, *flags):
    """Yields node 0. .ci/reference uses it."""
    shared, env = cluster()
    with running(model, *flags, *shared, "--node-rank", 1, env=env), serving(model, *flags, *shared, env=env) as server:
        yield server


def placed(*flags, n_nodes=1):
    """`flags`, and those that put every rank on the first card, or on the CPU if there is none."""
    import torch  # slow, and most tests do without

    given = dict(itertools.pairwise(map(str, flags)))
    shares, n_stages = given.get("--rank-tp-ratio", "1"), given.get("--rank-layer-ratio", "").count(",") + 1
    stages = (shares.split("/") if "/" in shares else [shares] * n_stages) * int(given.get("--dp-size", 1))
    nodes = [index * n_nodes // len(stages) for index, stage in enumerate(stages) for _ in stage.split(",")]
    cards = ",".join(str(node * torch.cuda.device_count()) for node in nodes)  # numbered through the nodes
    return *flags, *(("--rank-gpu-id", cards) if torch.cuda.is_available() else ("--device", "cpu"))
