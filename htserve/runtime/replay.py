"""On a CPU, a decode step's forward pass is recorded when it first runs, and replayed from then on."""

from collections.abc import Callable

from torch import Tensor

from htserve.cpu import Cpu
from htserve.cpu.tape import Tape
from htserve.layers.batch import Batch
from htserve.runtime.model import Hidden

Forward = Callable[[Batch], Hidden]


class Replayed:
    """For batches of one shape. Read its result before any other step runs: they share memory."""

    def __init__(self, cpu: Cpu, forward: Forward) -> None:
        self._cpu, self._forward = cpu, forward
        self.tape: Tape | None = None

    def __call__(self, batch: Batch) -> Hidden:
        if not self.tape:
            self._inputs = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
            with self._cpu.recording() as tape:
                self._hidden = self._forward(batch)
            self.tape = tape
        elif self.tape.obstacle:
            return self._forward(batch)
        else:
            for name, recorded in self._inputs.items():
                recorded.copy_(getattr(batch, name))
            self.tape.replay()
        return self._hidden
