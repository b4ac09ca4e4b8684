"""Compiles C++ with the Clang in the ziglang wheel for one of a few instruction sets and keeps the results on disk."""

import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import ziglang

from htserve.cuda.compiler import PACKAGE_ROOT, CompileError, Unit, cached_file
from htserve.errors import UserError

ZIG = Path(ziglang.__file__).with_name("zig")
# Products are fused with sums only within one expression, so a kernel rounds alike however it is unrolled.
OPTIONS = ["-std=c++20", "-O2", "-ffp-contract=on", "-fno-math-errno", "-fno-strict-aliasing", "-fno-slp-vectorize"]
OPTIONS += ["-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-nostdinc", "-Wno-psabi"]


@dataclass(frozen=True)
class InstructionSet:
    machine: str
    features: str  # that it needs, as /proc/cpuinfo names them
    options: str

    @property
    def clang_options(self) -> list[str]:
        return [f"--target={self.machine}-linux-gnu", *self.options.split(), *OPTIONS]


INSTRUCTION_SETS = {  # the fastest first
    "avx512-vnni": InstructionSet(
        "x86_64", "avx512bw avx512dq avx512vl avx512_vnni", "-march=x86-64-v4 -mavx512vnni -mprefer-vector-width=512"
    ),
    "avx-vnni": InstructionSet("x86_64", "avx2 bmi2 f16c fma avx_vnni", "-march=x86-64-v3 -mavxvnni"),
    "avx2": InstructionSet("x86_64", "avx2 bmi2 f16c fma", "-march=x86-64-v3"),
    "sse2": InstructionSet("x86_64", "", "-march=x86-64"),
    "neon-dotprod": InstructionSet("aarch64", "asimddp", "-march=armv8.2-a+dotprod -mno-outline-atomics"),
    "neon": InstructionSet("aarch64", "", "-march=armv8-a -mno-outline-atomics"),
}


def usable_instruction_sets() -> list[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    machine, features = platform.machine(), set(listed[1].split() if listed else ())
    of_machine = {name: it for name, it in INSTRUCTION_SETS.items() if it.machine == machine}
    names = [name for name, it in of_machine.items() if features >= set(it.features.split())]
    if not names:
        raise UserError(f"htserve computes on x86-64 and 64-bit ARM processors, and this one is {machine}.")
    return names


def shared_library(unit: Unit, target: InstructionSet) -> Path:
    """It is linked to nothing, and takes its few functions of libc and libm from the process."""
    options = target.clang_options

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "unit.o"), Path(folder, "unit.so")
            zig("clang", *options, f"-I{PACKAGE_ROOT}", *unit.definitions, "-c", unit.source, "-o", code)
            zig("ld.lld", "-shared", code, "-o", library)
            return library.read_bytes()

    return cached_file(f"{unit.source.stem}-{unit.digest(options, version('ziglang'))}.so", build)


def zig(*arguments: str | Path) -> None:
    result = subprocess.run([ZIG, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise CompileError(f"zig {' '.join(str(argument)[:200] for argument in arguments)} failed:\n{result.stderr}")
