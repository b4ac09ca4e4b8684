"""The default tier has an end-to-end test of each feature. Further cases that start ranks or compilers are slow."""

import pytest


def slow_except(cases, *quick):
    """For `parametrize`: puts every case but the `quick` ones in the slow tier."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
