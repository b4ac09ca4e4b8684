"""The one hash of a snapshot, made so that threads can share a large file: XXH3 of the XXH3 of each chunk."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

CHUNK_BYTES = 8 << 20
N_READERS = 8


def chunk_hasher() -> xxhash.xxh3_128:
    """For a chunk that comes in parts."""
    return xxhash.xxh3_128()


def chunk_hash(chunk: Any) -> bytes:
    """`chunk` is any contiguous buffer."""
    hasher = chunk_hasher()
    hasher.update(chunk)  # unlike the one-call form, this lets go of the GIL in every version
    return hasher.digest()


def joined(chunk_hashes: Iterable[bytes]) -> str:
    return chunk_hash(b"".join(chunk_hashes)).hex()


def bytes_hash(data: bytes) -> str:
    return joined(chunk_hash(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


def value_hash(value: object) -> str:
    return bytes_hash(msgspec.msgpack.encode(value, order="deterministic"))


def read_chunk(file: BinaryIO, start: int, evict: bool) -> bytes:
    """With `evict` it does not stay in the page cache: RAM may hold an offloaded model only once."""
    chunk = os.pread(file.fileno(), CHUNK_BYTES, start)
    if evict:
        os.posix_fadvise(file.fileno(), start, len(chunk), os.POSIX_FADV_DONTNEED)
    return chunk


def file_hash(path: Path, evict: bool = False) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(N_READERS) as readers:
        starts = range(0, path.stat().st_size, CHUNK_BYTES)
        return joined(readers.map(lambda start: chunk_hash(read_chunk(file, start, evict)), starts))
