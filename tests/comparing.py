"""How far a result is from its reference. Compare numbers through these, so that a NaN never passes.

NaN is what the emulator leaves in unwritten memory. It slips through Python's `max` and through `not error > limit`,
as a missing value does through `zip` and broadcasting. Here each of them is an AssertionError.
"""

import torch

SERVED_NAN = -9999.0  # JSON has no NaN or infinity, so a server sends this logprob for them


def assert_finite(values):
    """For results that are compared only with each other."""
    values = torch.as_tensor(values)
    assert (values.isfinite() & (values != SERVED_NAN)).all(), "a value is not finite"


def max_error(got, expected):
    """The largest absolute difference. Takes tensors, arrays and nested lists."""
    got, expected = _checked(got, expected)
    return (got - expected).abs().max().item()


def relative_error(got, expected):
    """The norm of the difference over the norm of `expected`. Equal values give 0, even zeros."""
    got, expected = _checked(got, expected)
    return 0.0 if torch.equal(got, expected) else ((got - expected).norm() / expected.norm()).item()


def _checked(got, expected):
    got, expected = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (got, expected))
    assert got.shape == expected.shape, f"the result has shape {list(got.shape)}, not {list(expected.shape)}"
    assert got.isfinite().all(), "the result is not finite"
    assert expected.isfinite().all(), "the reference is not finite"
    return got, expected
