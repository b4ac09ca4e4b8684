"""Finds a model's GGUF files, reads their headers and maps their tensors."""

from htserve.checkpoint.files import Checkpoint, open_checkpoint
from htserve.checkpoint.header import TensorInfo
from htserve.checkpoint.locate import resolve
from htserve.checkpoint.metadata import Metadata

__all__ = ["Checkpoint", "Metadata", "TensorInfo", "open_checkpoint", "resolve"]
