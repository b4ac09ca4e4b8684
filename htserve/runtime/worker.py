"""One rank, put together: its memory, its link to the other ranks, and the runner of its steps."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from cuda.bindings import driver
from msgspec.structs import replace

from htserve.cuda import Gpu
from htserve.cuda.calls import checked
from htserve.distributed import connect
from htserve.distributed.relayed_store import RelayedStore
from htserve.distributed.together import together
from htserve.hibernate.early import EarlyRestore, EarlyWeights
from htserve.hibernate.model_files import ModelFiles
from htserve.layers.quantization.gguf import Weights
from htserve.messages import LINK_TEST, MAX_TOP_LOGPROBS, Fetched, Loading, Message, Notice, Saturated, Step, StepResult
from htserve.planning.plan import Plan
from htserve.runtime.channel import entry_path
from htserve.runtime.memory import Memory
from htserve.runtime.residency import Residency
from htserve.runtime.runner import Runner
from htserve.runtime.saturation import Saturation
from htserve.scheduling.image import CacheImage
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
        self._plan, self._rank, self._report, self._restore = plan, rank, report, restore
        self.model_files = ModelFiles(plan.files)
        early_memory = restore.memory()
        gpu = Gpu() if plan.device == "cuda" else None
        is_split = len(plan.ranks) > 1
        self._loading_libraries, self._loading_cache = ThreadPoolExecutor(1, "libs"), ThreadPoolExecutor(1, "cache")
        if gpu:
            self._loading_libraries.submit(_load_libraries, samples=not plan.target.pooling)
        self.grammars = MaskFactory(self.model_files.checkpoint())
        self._saturation = Saturation(gpu) if gpu else None
        if is_split:  # the link test has a deadline, and a slow disk must not make it blame the link
            self._await_restore()
        # torch calls back into this store, and does not keep it alive.
        self._store = RelayedStore(partial(entry_path, folder), report) if plan.n_nodes > 1 else None
        self._world = connect(plan, rank, folder, gpu, partial(self._enter, LINK_TEST), self._store)
        self._enter("reserving memory")
        if gpu and is_split and _limits_kernel_time():
            report(
                Notice(f"Rank {rank}'s card ends kernels after a few seconds, even one that waits for another rank.")
            )
        memory = Memory(plan, plan.ranks[rank], gpu, early_memory)
        ctx = memory.context(self._world.tp)
        self._runner = Runner(ctx, self._world.pp, self.grammars)
        self.residency = Residency(plan, self.model_files, memory, self._world, gpu, hibernate_dir, report)
        image = None if is_split else self._loading_cache.submit(self._boot_cache)  # a split does it in `boot`
        if gpu:
            self._compile(gpu, ctx.weights)
            self._loading_libraries.shutdown()  # frees that thread's cuBLAS handle, since a capture cannot make one
            self._runner.capture()
        early = self._await_restore()
        if early_memory and not early:
            memory.weights.tensor.zero_()  # damaged bytes could lead the rehearsal anywhere
        if gpu:
            memory.reserve_activations()
            self._world.agree(True)  # a device waits for another only briefly
            self._runner.rehearse()
            gpu.n_saturated.zero_()  # weights that came early have multiplied padding and random numbers
        self.boot = partial(self.residency.boot, early, image.result() if image else None)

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

    def _compile(self, gpu: Gpu, weights: Weights) -> None:
        """The snapshot may still be arriving. Only if a kernel has to be timed does this wait for it."""

        @cache
        def wait_for_quiet() -> None:
            self._await_restore()
            self._enter("compiling kernels")

        self._enter("compiling kernels")
        weights.calibrate(self._plan.allow_low_precision, wait_for_quiet)
        if weights.prefill.half_sums or weights.prefill.int8:  # the choices that cost precision
            self._report(Notice(f"Rank {self._rank}: {weights.prefill} `--accumulation-dtype f32` keeps to fp32."))
        gpu.finish()

    def _boot_cache(self) -> CacheImage:
        self._restore.result(lambda fraction: None)  # the weights have the disk and the staging buffers first
        return self.residency.boot_cache()

    def _await_restore(self) -> EarlyWeights | None:
        """After this, no other thread uses the card."""
        early = self._restore.result(partial(self._enter, "restoring weights"))
        self._loading_libraries.shutdown()
        self._loading_cache.shutdown()
        return early

    def _enter(self, stage: str, fraction: float = 0.0) -> None:
        self._report(Loading(self._rank, stage, fraction))


def _load_libraries(samples: bool) -> None:
    """Those of cuBLAS's and torch's kernels that are slowest to load, which does not need the GIL.

    The rehearsal loads the others, and meets any error again.
    """
    x = torch.zeros(512, 512, dtype=torch.float16, device="cuda")
    for dtype in torch.float32, torch.float16:
        torch.mm(x, x.T, out_dtype=dtype)
    if samples:
        logits = torch.zeros(8, 200_000, device="cuda")
        logits.gather(1, logits.topk(MAX_TOP_LOGPROBS).indices)
        logits.index_select(0, logits.new_zeros(2, dtype=torch.int64))
        logits.where(logits > 0, logits).logsumexp(1)


def _limits_kernel_time() -> bool:
    """The driver's watchdog, which a display or Windows turns on. A rank sees only its own card."""
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
    return bool(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(0)))))
