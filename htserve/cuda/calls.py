"""Turns the status codes of cuda-bindings into exceptions."""

from typing import Any


class CudaError(RuntimeError):
    def __init__(self, status: Any) -> None:
        super().__init__(status.name)
        self.status = status


def checked(result: tuple[Any, ...]) -> Any:
    """A driver or NVRTC call returns (status, *values): gives the one value, or else the list of them."""
    status, *values = result
    if status:
        raise CudaError(status)
    return values[0] if len(values) == 1 else values
