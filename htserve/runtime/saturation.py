"""Follows how many values a rank's kernels have clipped to fp16, without adding to every step."""

from htserve.cuda import Gpu

POLL_STEPS = 64


class Saturation:
    def __init__(self, gpu: Gpu) -> None:
        self._counter = gpu.n_saturated
        self._seen = self._counter.to("cpu", copy=True)
        if self._counter.is_cuda:
            self._seen = self._seen.pin_memory()
        self._n_reported, self._n_steps = int(self._seen), 0

    def poll(self, idle: bool) -> int:
        """Call it as each step ends, for the values not yet told of. Unless the device is `idle`, they come late."""
        self._n_steps += 1
        if idle or self._n_steps % POLL_STEPS == 0:
            self._seen.copy_(self._counter, non_blocking=not idle)
        earlier, self._n_reported = self._n_reported, int(self._seen)
        return self._n_reported - earlier
