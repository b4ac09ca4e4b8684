"""One rank, put together: its memory, its link to the other ranks, and the runner of its steps."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from cuda.bindings import driver
from msgspec.structs import replace

from htserve.cuda import Gpu
from htserve.cuda.calls import checked
from htserve.distributed import connect
from htserve.distributed.relayed_store import RelayedStore
from htserve.distributed.together import together
from htserve.hibernate.early import EarlyRestore
from htserve.hibernate.model_files import ModelFiles
from htserve.messages import LINK_TEST, Fetched, Loading, Message, Notice, Saturated, Step, StepResult
from htserve.planning.plan import Plan
from htserve.runtime.channel import entry_path
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from htserve.runtime.runner import Runner
from htserve.runtime.saturation import Saturation
from htserve.text.masks import MaskFactory


class Worker:
    def __init__(
        self,
        plan: Plan,
        rank: int,
        folder: Path,
        hibernate_dir: Path | None,
        report: Callable[[Message], None],
        restore: EarlyRestore,
    ) -> None:
        torch.set_grad_enabled(False)
        if (n_threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(n_threads):
            torch.set_num_threads(int(n_threads))  # a standby hears of it only after torch has read it
        self._plan, self._report = plan, report
        self.model_files = ModelFiles(plan.files)
        early_memory = restore.memory()
        await_weights = partial(restore.result, lambda fraction: report(Loading(rank, "restoring weights", fraction)))
        gpu = Gpu() if plan.device == "cuda" else None
        meanwhile = ThreadPoolExecutor(1, "cublas")
        if gpu:
            meanwhile.submit(_load_cublas)
        self.grammars = MaskFactory(self.model_files.checkpoint())
        self._saturation = Saturation(gpu) if gpu else None
        # torch calls back into this store, and does not keep it alive.
        self._store = RelayedStore(partial(entry_path, folder), report) if plan.n_nodes > 1 else None
        self._world = connect(plan, rank, folder, gpu, lambda: report(Loading(rank, LINK_TEST, 0.0)), self._store)
        report(Loading(rank, "reserving memory", 0.0))
        if gpu and len(plan.ranks) > 1 and _limits_kernel_time():
            report(
                Notice(f"Rank {rank}'s card ends kernels after a few seconds, even one that waits for another rank.")
            )
        memory = Memory(plan, plan.ranks[rank], gpu, early_memory)
        ctx = memory.context(self._world.tp)
        self._runner = Runner(ctx, self._world.pp, self.grammars)
        meanwhile.shutdown()
        if gpu:
            report(Loading(rank, "compiling kernels", 0.0))
            ctx.weights.calibrate(plan.allow_low_precision, wait_for_quiet=await_weights)
            if ctx.weights.prefill.half_sums or ctx.weights.prefill.int8:  # the choices that cost precision
                report(Notice(f"Rank {rank}: {ctx.weights.prefill} `--accumulation-dtype f32` keeps to fp32."))
            gpu.finish()
            self._runner.capture()
            if early_memory and not await_weights():
                memory.weights.tensor.zero_()  # damaged bytes could lead the rehearsal anywhere
            memory.reserve_activations()
            self._world.agree(True)  # a device waits for another only briefly
            self._runner.rehearse()
            gpu.n_saturated.zero_()  # weights that came early have multiplied padding and random numbers
        self.grammars.wait()
        self.residency = Residency(plan, self.model_files, memory, self._world, gpu, hibernate_dir, report)
        self.boot = partial(self.residency.boot, await_weights())

    def launch(self, step: Step) -> None:
        self._runner.launch(step)

    def collect(self) -> StepResult:
        """Waits for the oldest step that has not been collected."""
        result = self._runner.collect()
        self._world.check()
        if (fetched := self._runner.traffic.last) != Fetched():
            self._report(fetched)
        if self._saturation and (n_values := self._saturation.poll(self._runner.is_idle)):
            self._report(Saturated(n_values))
        if self._plan.dp_attention:  # each rank knows only its own requests' tokens
            first, *others = together(self._world, lambda: result, StepResult)
            result = replace(first, others=others)
        return result


def _load_cublas() -> None:
    """Its first products take 0.2 s, and not the GIL. The rehearsal meets any error again."""
    x = torch.zeros(512, 512, dtype=torch.float16, device="cuda")
    for dtype in torch.float32, torch.float16:
        torch.mm(x, x.T, out_dtype=dtype)


def _limits_kernel_time() -> bool:
    """The driver's watchdog, which a display or Windows turns on. A rank sees only its own card."""
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
    return bool(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(0)))))
