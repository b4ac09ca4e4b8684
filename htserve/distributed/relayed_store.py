"""Where ranks on several hosts learn each other's addresses. torch's own TCPStore would answer anyone."""

import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from htserve.errors import UserError
from htserve.messages import Entry

POLL_SECONDS = 0.01
SECRET = "htserve-secret"


class RelayedStore(dist.Store):  # type: ignore[name-defined,misc]
    """`publish` takes an entry to every host, where it becomes the file `path_of` its key.

    It has what gloo and NCCL need to connect, and no deadline: it is the front that notices a rank that never comes.
    """

    def __init__(self, path_of: Callable[[str], Path], publish: Callable[[Entry], None]) -> None:
        super().__init__()
        self._path_of, self._publish = path_of, publish

    def set(self, key: str, value: bytes | str) -> None:
        self._publish(Entry(key, value.encode() if isinstance(value, str) else value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._path_of(key).read_bytes()

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._path_of(key).exists() for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            time.sleep(POLL_SECONDS)

    def authenticate(self, members: Sequence[int], gloo: Any) -> None:
        """gloo takes whoever connects first for its peer. So each pair proves a secret that came through this store."""
        rank = dist.get_rank()
        if rank == 0 and not self.check([SECRET]):
            self.set(SECRET, secrets.token_bytes())
        secret = self.get(SECRET)

        def proof(source: int, to: int) -> torch.Tensor:
            return torch.tensor(list(hmac.digest(secret, f"{source} to {to} of {members}".encode(), "sha256")))

        others = [other for other in members if other != rank]
        sends: list[Any] = [dist.isend(proof(rank, other), other, group=gloo) for other in others]
        received = {other: torch.zeros(32, dtype=torch.int64) for other in others}
        for other in others:
            dist.recv(received[other], other, group=gloo)
        for other, send in zip(others, sends, strict=True):
            send.wait()
            if not torch.equal(received[other], proof(other, rank)):
                raise UserError(f"What connected to rank {rank} as rank {other} did not prove the cluster's key.")
