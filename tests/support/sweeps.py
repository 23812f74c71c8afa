"""Splits a sweep between `make test` and `make test-slow`."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def sweep(cases, *, quick):
    """Values for one parameter. Those that are not among the `quick` are marked as slow."""
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]
