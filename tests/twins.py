"""Has a server's CPU ranks run the fp32 twins, which no flag asks for.

The CPU's own kernels round what they multiply by quantized weights, and so cannot be held as close to transformers.
"""

import runpy
import sys
from unittest import mock

from htserve.checkpoint import open_checkpoint
from htserve.checkpoint.blocks import HELD
from htserve.planning.layout import lay_out_weights
from tests.serving import HTSERVE


def unrounded(path, command=HTSERVE):
    """Stands in for a `python -m` command that serves this file. One of floats keeps the CPU's kernels."""
    is_quantized = any(HELD[tensor.held_type].size > 1 for tensor in open_checkpoint(path).tensors.values())
    return [*command[:2], __spec__.name, *command[2:]] if is_quantized else command


if __name__ == "__main__":
    with mock.patch("htserve.planning.budget.lay_out_weights", lambda *args: lay_out_weights(*args[:2], twins=True)):
        runpy.run_module(sys.argv.pop(1), run_name="__main__")
