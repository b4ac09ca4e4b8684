"""Whether the NVIDIA driver can run the installed PyTorch, found out without importing it."""

import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from htserve.errors import UserError

MIN_CUDA = (12, 4)  # the first with cuFuncGetParamInfo
# By the major version of CUDA, within which any driver runs any build. 2.11 is the last for CUDA 12 with the RTX 50.
INSTALL_TORCH = {
    12: "{python} -m pip install uv && {python} -m uv pip install --torch-backend cu128 torch==2.11.0+cu128",
    13: "{python} -m pip install --force-reinstall torch",
}


def check_driver(version: int) -> None:
    """`version` is the newest CUDA that the driver runs, as 1000 * major + 10 * minor."""
    major, minor = version // 1000, version % 1000 // 10
    if (major, minor) < MIN_CUDA:
        raise UserError(
            f"The NVIDIA driver is for CUDA {major}.{minor}, and htserve needs 12.4 or later. "
            "Update it to 580 or later, or pass --device cpu."
        )
    built_for = torch_cuda()
    if built_for and int(built_for.partition(".")[0]) <= major:
        return
    command = INSTALL_TORCH[min(major, max(INSTALL_TORCH))].format(python=shlex.quote(sys.executable))
    raise UserError(
        f"PyTorch is built for {f'CUDA {built_for}' if built_for else 'the CPU only'}, and the NVIDIA driver is for "
        f"CUDA {major}.{minor}. {'Update the driver, pass' if built_for else 'Pass'} --device cpu, or run: {command}"
    )


def torch_cuda() -> str | None:
    """What `torch.version.cuda` would say."""
    package = find_spec("torch")
    assert package and package.origin
    cuda: str | None = runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]
    return cuda
