"""Makes a transformers model use the experts that the engine chose.

Where two experts nearly tie, fp16 rounding may choose either, and that moves logprobs by tenths. So the choice and the
arithmetic are checked apart. A choice must be the one that the model's own router makes of logits within the tolerance
of its own. The model then weighs and runs those experts itself, and the logprobs must match with no further allowance.
"""

from contextlib import ExitStack, contextmanager

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from tests.comparing import assert_finite


class Routing:
    """What a `RouterLog` holds so far."""

    def __init__(self, log, tolerance):
        self._logits, self._experts = map(torch.from_numpy, log.read())
        self._tolerance = tolerance
        assert_finite(self._logits)

    def find(self, logits):
        """The engine's logits and experts for the reference's `logits`, [rows, n_experts].

        Its logits identify a row, whatever chunk, window or rank it was in. Of a row computed twice, the later counts.
        """
        assert_finite(logits)
        distances = torch.cdist(logits.float(), self._logits, p=torch.inf)
        error = distances.amin(1).max()
        assert error < self._tolerance, f"a router's logit is off by {error:.3f}"
        latest = ((distances < self._tolerance) * torch.arange(len(self._logits))).amax(1)
        return self._logits[latest], self._experts[latest]


@contextmanager
def same_experts(model, log, tolerance):
    """Within this, `model` follows the choices in `log`, and raises AssertionError at one that no near tie explains."""
    routers = [module for name, module in model.model.named_modules() if name.endswith(("mlp.gate", ".router"))]
    routing = Routing(log, tolerance) if routers else None

    def follow(router, inputs, _):
        with _Overruled() as own:
            router.forward(*inputs)
        logits, experts = routing.find(own.logits)
        with _Overruled(logits=logits):  # what it takes for the engine's logits, by its own rules on groups and biases
            assert _same_sets(router.forward(*inputs)[2], experts), "an expert was chosen that is not among the top k"
        with _Overruled(experts=experts):
            result = router.forward(*inputs)
        assert torch.equal(result[2], experts), "this router does not choose by torch.topk"
        return result

    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(follow))
        yield


def _same_sets(left, right):
    return torch.equal(left.sort().values, right.sort().values)


class _Overruled(TorchFunctionMode):
    """A router's product gives `logits`, and its top k over all experts gives `experts`. One over groups is left."""

    def __init__(self, logits=None, experts=None):
        self.logits, self._experts = logits, experts

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.topk and self._experts is not None and arguments[0].shape == self.logits.shape:
            return arguments[0].gather(1, self._experts), self._experts
        result = function(*arguments, **options or {})
        if function is linear:
            self.logits = result if self.logits is None else self.logits
            return self.logits
        return result
