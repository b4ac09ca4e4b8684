"""A model that is still on the hub, read by HTTP ranges: a few megabytes tell whether it is worth downloading."""

from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from numpy.typing import NDArray

from htserve.checkpoint.files import Check, Checkpoint, holds_mtp, with_sidecar
from htserve.checkpoint.header import CutShort, FileHeader, parse_header
from htserve.errors import UserError

FIRST_READ_BYTES = 1 << 20  # and then as much again as has been read, until the header ends


class RemoteCheckpoint(Checkpoint):
    """Its `files` are named as in the repository."""

    def __init__(self, repository: str, revision: str | None, parts: Sequence[str], sidecars: Sequence[str]) -> None:
        self._repository, self._revision = repository, revision
        headers = [self._header(Path(part)) for part in parts]
        super().__init__(*with_sidecar(headers, map(Path, sidecars), self._header))

    def first_to_pass(self, check: Check, drafters: Sequence[str]) -> Checkpoint:
        """The model with one of `drafters`, or alone, which is tried first if it has an MTP layer."""
        order: list[str | None] = [None, *drafters] if self.has_mtp else [*drafters, None]
        errors = {}
        for name in order:
            try:
                if (header := name and self._header(Path(name))) and holds_mtp(header):
                    continue
                check(checkpoint := self.with_drafter(header) if header else self)
            except UserError as error:
                errors[name] = error
            else:
                return checkpoint
        raise errors[None]

    def with_first_projector(self, chosen: Checkpoint, check: Check, names: Sequence[Path]) -> Checkpoint:
        """`chosen` with the first of these mmproj files that passes, or as it is."""
        for name in names:
            with suppress(UserError):
                check(seeing := chosen.with_projector(self._header(name)))
                return seeing
        return chosen

    def _bytes(self, file: Path, offset: int, n_bytes: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._read(file, offset, offset + n_bytes), np.uint8)

    def _header(self, file: Path) -> FileHeader:
        file_bytes = huggingface_hub.get_hf_file_metadata(self._url(file)).size or 0
        start = b""
        while (stop := max(2 * len(start), FIRST_READ_BYTES)) < file_bytes:
            start += self._read(file, len(start), stop)
            with suppress(CutShort):
                return parse_header(file, start, file_bytes)
        return parse_header(file, start + self._read(file, len(start), file_bytes), file_bytes)

    def _read(self, file: Path, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with session.stream("GET", self._url(file), headers=headers, timeout=timeout, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            first = start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # a mirror may ignore the range
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk
                if first + len(data) >= stop:
                    return bytes(data[start - first : stop - first])
        raise ConnectionError(f"{file} ended after {first + len(data):,} bytes")

    def _url(self, file: Path) -> str:
        return huggingface_hub.hf_hub_url(self._repository, file.as_posix(), revision=self._revision)
