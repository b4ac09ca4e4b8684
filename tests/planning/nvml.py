"""NVML as nvml.h documents it, behind pynvml's own wrappers' names."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from htserve.planning import driver, nvml

MIB = 1 << 20


@dataclass
class Device:
    name: str = "NVIDIA GeForce RTX 3090"
    capability: tuple = (8, 6)
    mib: int = 24576
    used_mib: int = 450
    bits: int = 384
    mhz: int = 9751
    generation: int = 4  # the most that card and slot allow together
    lanes: int = 16
    display: bool = False
    drawing_mib: tuple = ()  # of each graphics process; None where Windows manages the memory
    faults: dict = field(default_factory=dict)  # an error code by function, or under "*" for all that take its handle


def rtx_3060(**fields):
    return Device("NVIDIA GeForce RTX 3060", mib=12288, used_mib=250, bits=192, mhz=7501, **fields)


def rtx_5090(**fields):
    return Device("NVIDIA GeForce RTX 5090", (12, 0), 32607, 650, 512, 14001, **{"generation": 5} | fields)


def gtx_1080(**fields):
    return Device("NVIDIA GeForce GTX 1080", (6, 1), 8192, 100, 256, 5005, 3, **fields)


def install(monkeypatch, devices, driver_cuda=13000, torch_cuda="13.0", wsl=False):
    """Card i gets the UUID GPU-ii-card. Every call needs an `nvmlInit` that has not been shut down."""
    state = SimpleNamespace(n_open=0)

    def define(name, answer, takes_handle=False):
        def call(*arguments):
            if not state.n_open:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            if takes_handle:
                faults = arguments[0].device.faults
                if code := faults.get(name, faults.get("*")):
                    raise pynvml.NVMLError(code)
                arguments = arguments[0].device, *arguments[1:]
            return answer(*arguments)

        monkeypatch.setattr(pynvml, name, call)

    def handle(index):
        if code := devices[index].faults.get("nvmlDeviceGetHandleByIndex"):
            raise pynvml.NVMLError(code)
        return SimpleNamespace(device=devices[index])

    def count(change):
        state.n_open += change

    def index_of(device):
        return next(index for index, other in enumerate(devices) if other is device)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: count(1))
    define("nvmlShutdown", lambda: count(-1))
    define("nvmlSystemGetCudaDriverVersion_v2", lambda: driver_cuda)
    define("nvmlDeviceGetCount", devices.__len__)  # it counts cards that cannot be opened too
    define("nvmlDeviceGetHandleByIndex", handle)
    for name, answer in {
        "UUID": lambda it: f"GPU-{index_of(it)}{index_of(it)}-card",
        "Name": lambda it: it.name,
        "CudaComputeCapability": lambda it: it.capability,
        "MemoryInfo": lambda it: SimpleNamespace(total=it.mib * MIB, free=(it.mib - it.used_mib) * MIB),
        "MemoryBusWidth": lambda it: it.bits,
        "MaxClockInfo": lambda it, clock: it.mhz if clock == pynvml.NVML_CLOCK_MEM else 1900,
        "MaxPcieLinkGeneration": lambda it: it.generation,
        "CurrPcieLinkGeneration": lambda it: 1,  # an idle card's
        "MaxPcieLinkWidth": lambda it: 16,
        "CurrPcieLinkWidth": lambda it: it.lanes,
        "DisplayActive": lambda it: int(it.display),
        "GraphicsRunningProcesses": lambda it: [SimpleNamespace(usedGpuMemory=n and n * MIB) for n in it.drawing_mib],
    }.items():
        define(f"nvmlDeviceGet{name}", answer, takes_handle=True)
    monkeypatch.setattr(driver, "torch_cuda", lambda: torch_cuda)
    monkeypatch.setattr(nvml, "WSL_DEVICE", SimpleNamespace(exists=lambda: wsl))
    nvml._warn_once.cache_clear()
    for variable in "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER":
        monkeypatch.delenv(variable, raising=False)
