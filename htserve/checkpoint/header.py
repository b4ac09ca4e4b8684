"""Reads one GGUF file's header, and trusts no count or offset in it."""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from htserve.checkpoint.blocks import STORED, TOKEN_MAP, TOKEN_MAP_TYPE, row_bytes
from htserve.checkpoint.metadata import ARRAY, FORMATS, LENGTH, STRING, Field, Metadata
from htserve.checkpoint.paths import require_utf8
from htserve.errors import UserError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# Each is many times what the largest published models need, and keeps a damaged header quick to refuse.
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_STRINGS = 1 << 22  # in all arrays together
MAX_NAME_BYTES = 1 << 10
MAX_HEADER_BYTES = 1 << 28
MAX_DIMENSIONS = 4

TYPE_NAMES = {block.id: name for name, block in STORED.items()}


class CutShort(UserError):
    """The data ends inside the header."""


class TensorInfo(Struct, frozen=True):
    name: str
    type: str  # a key of `STORED`
    shape: tuple[int, ...]  # in numpy's order: blocks run along the last dimension
    file: Path
    offset: int  # from the start of the file
    n_bytes: int
    scale: "TensorInfo | None" = None  # see scales.py

    @property
    def held_type(self) -> str:
        """The key in `HELD` of the blocks that a rank holds."""
        return f"{self.type}_SCALED" if self.scale or self.type == "F8_E4M3" else self.type


class FileHeader(NamedTuple):
    path: Path
    metadata: Metadata
    tensors: list[TensorInfo]


def read_header(path: Path) -> FileHeader:
    require_utf8(path)
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file. Name a .gguf file.")
        with path.open("rb") as file:
            _check_magic(path, file.read(len(MAGIC)))  # before mapping it, which an empty file would fail
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(path, data, len(data))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def parse_header(path: Path, start: bytes | mmap.mmap, file_bytes: int) -> FileHeader:
    """From the `start` of a file that has `file_bytes` in all. Raises `CutShort` if the header goes on beyond that."""
    _check_magic(path, start[: len(MAGIC)])
    return _Parser(path, start, file_bytes).header()


def _check_magic(path: Path, magic: bytes) -> None:
    if magic != MAGIC:
        raise UserError(f"{path} is not a GGUF file. Name a .gguf file, or download this one again.")


class _Parser:
    def __init__(self, path: Path, data: bytes | mmap.mmap, file_bytes: int) -> None:
        self.path = path
        self.data = data
        self.file_bytes = file_bytes
        self.position = len(MAGIC)
        self.n_strings = 0

    def header(self) -> FileHeader:
        version = self.integer(4)
        if version not in VERSIONS:
            found = f"GGUF version {version}" if version & 0xFFFF else "a big-endian GGUF file"
            raise UserError(f"{self.path} is {found}; htserve reads little-endian v2 and v3. Convert the model again.")
        n_tensors, n_keys = self.count("tensors", MAX_ENTRIES), self.count("keys", MAX_ENTRIES)
        fields = {self.name(): self.field() for _ in range(n_keys)}
        if len(fields) < n_keys:
            raise self.damaged("a key is repeated")
        metadata = Metadata(str(self.path), fields)
        entries = [self.tensor_entry() for _ in range(n_tensors)]

        alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
        if alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged(f"its alignment is {alignment}")
        start = self.position + -self.position % alignment
        tensors = [self.tensor(name, type, shape, start + offset) for name, type, shape, offset in entries]
        self.check_extents(tensors, alignment)
        return FileHeader(self.path, metadata, tensors)

    def field(self) -> Field:
        type, length = self.integer(4), None
        if type == ARRAY:
            type, length = self.integer(4), self.count("items in one list", MAX_HEADER_BYTES)
        n_items = 1 if length is None else length
        if type == STRING:
            return Field(type, length, self.take(self.strings_bytes(n_items)))
        if type not in FORMATS:
            raise self.damaged(f"a key has the unknown value type {type}")
        return Field(type, length, self.take(n_items * struct.calcsize(FORMATS[type])))

    def strings_bytes(self, n_strings: int) -> int:
        """Measures strings without decoding them. On a large vocabulary this loop is most of a header's cost."""
        self.n_strings += n_strings
        if self.n_strings > MAX_STRINGS:
            raise self.damaged(f"it claims {self.n_strings:,} strings")
        data, unpack, stop = self.data, LENGTH.unpack_from, self.position
        try:
            for _ in range(n_strings):
                stop += 8 + unpack(data, stop)[0]
        except (struct.error, OverflowError):
            raise self.cut_short() from None
        return stop - self.position

    def tensor_entry(self) -> tuple[str, int, tuple[int, ...], int]:
        name, n_dimensions = self.name(), self.integer(4)
        if not 1 <= n_dimensions <= MAX_DIMENSIONS:
            raise self.damaged(f"{name!r} has {n_dimensions:,} dimensions")
        shape = tuple(self.integer(8) for _ in range(n_dimensions))[::-1]
        return name, self.integer(4), shape, self.integer(8)

    def tensor(self, name: str, type_id: int, shape: tuple[int, ...], offset: int) -> TensorInfo:
        if type_id not in TYPE_NAMES or (TYPE_NAMES[type_id] == TOKEN_MAP_TYPE) != (name == TOKEN_MAP):
            raise UserError(
                f"{self.path} stores {name!r} as {_type_name(type_id)}, which htserve cannot decode. "
                "Use another quantization of the model, such as Q4_K_M or Q8_0."
            )
        type = TYPE_NAMES[type_id]
        if not 0 < math.prod(shape) < 1 << 40 or shape[-1] % STORED[type].size:
            raise self.damaged(f"the {type} tensor {name!r} has the shape {list(shape)}")
        return TensorInfo(name, type, shape, self.path, offset, math.prod(shape[:-1]) * row_bytes(type, shape[-1]))

    def check_extents(self, tensors: list[TensorInfo], alignment: int) -> None:
        ordered = sorted(tensors, key=lambda tensor: tensor.offset)
        for before, after in pairwise(ordered):
            if before.offset + before.n_bytes > after.offset:
                raise self.damaged(f"{before.name!r} overlaps {after.name!r}")
        if misplaced := [tensor.name for tensor in tensors if tensor.offset % alignment]:
            raise self.damaged(f"{misplaced[0]!r} is not aligned")
        if ordered and (needed := ordered[-1].offset + ordered[-1].n_bytes) > self.file_bytes:
            raise UserError(
                f"{self.path} is truncated: it has {self.file_bytes:,} of {needed:,} bytes. Download it again."
            )

    def name(self) -> str:
        return self.take(self.count("bytes in one name", MAX_NAME_BYTES)).decode(errors="replace")

    def count(self, what: str, limit: int) -> int:
        count = self.integer(8)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def integer(self, n_bytes: int) -> int:
        return int.from_bytes(self.take(n_bytes), "little")

    def take(self, n_bytes: int) -> bytes:
        start, self.position = self.position, self.position + n_bytes
        if self.position > len(self.data):
            raise self.cut_short()
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over {MAX_HEADER_BYTES >> 20} MiB")
        return self.data[start : self.position]

    def cut_short(self) -> CutShort:
        return CutShort(f"{self.path} is truncated or damaged: it ends inside its header. Download it again.")

    def damaged(self, fault: str) -> UserError:
        return UserError(f"{self.path} is damaged: {fault}. Download it again.")


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    return {type.value: type.name for type in GGMLQuantizationType}.get(type_id, f"the unknown type {type_id}")
