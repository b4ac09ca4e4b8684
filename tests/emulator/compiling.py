"""Compiles kernels for a card that is not here, and holds every launch to that card's limits."""

import math
import struct

import torch

from htserve.cuda import Gpu
from htserve.cuda.target import Target

CONSUMER_ARCHS = ["sm_75", "sm_86", "sm_89", "sm_120"]
REGISTERS_PER_BLOCK = 65536
MAX_THREADS, REGISTER_COUNT = 0x05, 0x2F  # attributes in a cubin's .nv.info sections


class CompilingGpu(Gpu):
    """`arch` is such as "sm_86". Tensors are on the CPU, and a launch leaves them as they were."""

    def __init__(self, arch):
        self._arch = arch
        super().__init__()

    def _open(self):
        return torch.device("cpu"), Target.named(self._arch), 68

    def _load(self, unit, name):
        return CompiledFunction(self._cubins[unit].result(), name, self.target.capability)


class CompiledFunction:
    def __init__(self, cubin, name, capability):
        self._name = name
        sections = elf_sections(cubin)
        if f".text.{name}" not in sections:
            raise LookupError(f'there is no extern "C" kernel named {name}')
        reserved = 1024 if capability >= (9, 0) else 0  # the driver's own share, which newer cubins count in
        self.static_shared_bytes = max(0, len(sections.get(f".nv.shared.{name}", b"")) - reserved)
        symbols = [text_at(sections[".strtab"], at) for (at,) in struct.iter_unpack("I20x", sections[".symtab"])]
        registers = dict(attributes(sections[".nv.info"], REGISTER_COUNT))[symbols.index(name)]
        bounds = map(math.prod, attributes(sections[f".nv.info.{name}"], MAX_THREADS))
        warps = REGISTERS_PER_BLOCK // (32 * 8 * math.ceil(registers / 8)) // 4 * 4  # dealt out to four schedulers
        self.max_threads = min(1024, 32 * warps, *bounds)

    def check(self, signature):
        """Arguments do not depend on the card, so they are left to the emulator."""

    def launch(self, grid, threads, shared_bytes, arguments):
        if threads > self.max_threads:
            raise ValueError(f"{self._name} was given {threads} threads, and can run {self.max_threads}")


def elf_sections(elf):
    table, count, names = struct.unpack_from("40xQ12xHH", elf)
    headers = list(struct.iter_unpack("I20xQQ24x", elf[table : table + 64 * count]))
    strings = elf[headers[names][1] :]
    return {text_at(strings, name): elf[start : start + size].ljust(size) for name, start, size in headers}


def text_at(strings, start):
    return strings[start : strings.index(0, start)].decode()


def attributes(section, wanted):
    """Yields the words of each such attribute. A record is a format, an attribute and, in format 4, a size."""
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("BBH", section, at)
        if attribute == wanted:
            yield struct.unpack_from(f"{size // 4}I", section, at + 4)
        at += 4 + (size if form == 4 else 0)
