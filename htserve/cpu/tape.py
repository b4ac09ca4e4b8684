"""Records a pass once and replays it without the Python that made it, as a CUDA graph does.

A tape holds the kernels' calls, and between them any torch operations. Their tensors keep their addresses. A pass that
reads a tensor's values in Python, as the twins do, might go another way next time, and so cannot be recorded.
"""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

ALIGNMENT = 64
METADATA = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
SHAPED_BY_VALUES = {"bincount", "masked_select", "nonzero", "repeat_interleave", "unique"}


class Arena:
    """The temporaries of all tapes. A block is used again once its tensor is gone, even by another tape."""

    def __init__(self) -> None:
        self._free: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self.addresses: set[int] = set()

    def like(self, tensor: Tensor) -> Tensor:
        size = max(ALIGNMENT, 1 << (tensor.nbytes - 1).bit_length())
        if not self._free[size]:
            self._free[size].append(torch.empty(size, dtype=torch.uint8).numpy())
        block = self._free[size].pop()
        lent = block[: tensor.nbytes]
        weakref.finalize(lent, self._free[size].append, block)
        self.addresses.add(block.ctypes.data)
        return torch.from_numpy(lent).view(tensor.dtype).view(tensor.shape)


class Tape(TorchFunctionMode):
    """What runs inside it is recorded too. `obstacle` then names what prevents a replay, if anything does."""

    def __init__(self, arena: Arena, run_calls: Callable[[Any, int], None]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._arena, self._run_calls = arena, run_calls
        self._steps: list[Callable[[], object]] = []
        self._calls: list[tuple[int, bytes]] = []  # of kernels, since the last step
        self._kept: list[object] = []

    def replay(self) -> None:
        assert not self.obstacle
        for step in self._steps:
            step()

    def note_call(self, address: int, cells: bytes, args: tuple[object, ...]) -> None:
        self._calls.append((address, cells))
        with torch._C.DisableTorchFunction():
            self._kept += [it for it in _tensors(args) if _storage(it) not in self._arena.addresses]

    def __exit__(self, *exception: object) -> None:
        self._end_calls()
        super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if self.obstacle:
            return func(*args, **kwargs)
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        versions = [it._version for it in inputs]
        result = func(*args, **kwargs)
        if func is torch.empty:
            return self._arena.like(result) if result.numel() else result
        outputs, storages = list(_tensors(result)), set(map(_storage, inputs))
        mutates = versions != [it._version for it in inputs]
        is_view = bool(outputs) and all(_storage(it) in storages for it in outputs)
        if name in SHAPED_BY_VALUES or (name == "__getitem__" and any(it.dtype == torch.bool for it in inputs[1:])):
            self.obstacle = name
        elif mutates:
            self._add_step(functools.partial(func, *args, **kwargs))
        elif outputs and not is_view:
            self._add_step(functools.partial(_recompute, outputs, func, args, kwargs))
        elif len(inputs) > 1 if is_view else inputs and name not in METADATA:  # a tensor as an index, or its values
            self.obstacle = name
        return result

    def _add_step(self, step: Callable[[], object]) -> None:
        self._end_calls()
        self._steps.append(step)

    def _end_calls(self) -> None:
        if calls := self._calls:
            words = [word for address, cells in calls for word in (address, _address(cells))]
            self._steps.append(functools.partial(self._run_calls, (ctypes.c_void_p * len(words))(*words), len(calls)))
            self._kept.append(calls)
            self._calls = []


def _recompute(outputs: list[Tensor], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for output, value in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
        output.copy_(value)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, slice):
        yield from _tensors((value.start, value.stop, value.step))


def _address(cells: bytes) -> int | None:
    return ctypes.cast(ctypes.c_char_p(cells), ctypes.c_void_p).value


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
