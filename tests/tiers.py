"""The default tier has an end-to-end test of each feature. Further cases that take seconds are slow."""

import pytest


def slow_except(cases, *quick):
    """For `parametrize`: puts every case but the `quick` ones in the slow tier."""
    assert all(case in cases for case in quick)
    return [case if case in quick else _slow(case) for case in cases]


def _slow(case):
    return pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow)
