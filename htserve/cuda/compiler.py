"""Compiles CUDA C++ with NVRTC, and keeps the results on disk."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import xxhash
from cuda.bindings import nvrtc

from htserve.cuda.calls import checked
from htserve.errors import UserError

PACKAGE_ROOT = Path(__file__).parents[1]
INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
OPTIONS = ["-std=c++17", "-default-device"]  # without the second, NVRTC refuses generic lambdas

NvrtcCall = Callable[..., tuple[Any, ...]]


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Unit:
    """One compilation: a source, which may hold several kernels, and its macros."""

    source: Path
    macros: tuple[tuple[str, int | str], ...]

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in self.macros]

    def digest(self, *settings: object) -> str:
        """Changes with the source, the headers that it reaches, the macros and the compiler's `settings`."""
        texts: dict[Path, bytes] = {}
        pending = [self.source]
        while pending:
            if (path := pending.pop()) not in texts:
                texts[path] = path.read_bytes()
                pending += [PACKAGE_ROOT / name.decode() for name in INCLUDE.findall(texts[path])]
        return xxhash.xxh3_128_hexdigest(repr((list(texts.values()), self.definitions, settings)).encode())


def cached_file(name: str, build: Callable[[], bytes]) -> Path:
    """The cache's file of that name, built if it is missing. Ranks may race here, so it appears whole or not at all."""
    path = platformdirs.user_cache_path("htserve") / "kernels" / name
    if not path.exists():
        content = build()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder, Path(folder, name).open("wb") as draft:
                draft.write(content)
                draft.flush()
                os.fsync(draft.fileno())
                Path(draft.name).replace(path)
        except OSError as error:
            raise UserError(
                f"Cannot keep compiled kernels in {path.parent}: {error.strerror}. Point XDG_CACHE_HOME elsewhere."
            ) from None
    return path


def cubin(unit: Unit, arch: str) -> bytes:
    """The machine code for `arch`, such as "sm_86". Needs no GPU, and runs in parallel across threads."""
    return _cached(unit, [arch], lambda: _compile(unit, arch, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))


def ptx(unit: Unit, arch: str) -> bytes:
    """Only instructions that `arch` has, as text that ends in a zero byte."""
    return _compile(unit, arch.replace("sm_", "compute_"), nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)


def cubin_through_ptx(unit: Unit, older: str, arch: str) -> bytes:
    """An `older` architecture's PTX, assembled for `arch`. The driver would do that too, but one unit at a time."""
    return _cached(unit, [older, arch], lambda: _assemble(ptx(unit, older), arch))


def _cached(unit: Unit, archs: list[str], build: Callable[[], bytes]) -> bytes:
    digest = unit.digest(archs, OPTIONS, checked(nvrtc.nvrtcVersion()))
    return cached_file(f"{unit.source.stem}-{digest}.cubin", build).read_bytes()


def _assemble(text: bytes, arch: str) -> bytes:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch={arch}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "unit")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        return bytes(code)
    finally:
        nvjitlink.destroy(linker)


def _compile(unit: Unit, arch: str, get_size: NvrtcCall, get_code: NvrtcCall) -> bytes:
    options = [f"-arch={arch}", *OPTIONS]
    arguments = [option.encode() for option in (*options, f"-I{PACKAGE_ROOT}", *unit.definitions)]
    program = checked(nvrtc.nvrtcCreateProgram(unit.source.read_bytes(), unit.source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        if status:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            settings = " ".join([*options, *unit.definitions])
            raise CompileError(f"{unit.source} did not compile with {settings}:\n{log[:-1].decode()}")
        code = bytes(checked(get_size(program)))
        checked(get_code(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
