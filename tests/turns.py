"""Keeps a matrix of cases short by default, and whole among the slow tests."""

from itertools import product

import pytest


def in_turns(cases, *variants, every=1):
    """Every case with every variant. `make test` runs every nth case with one, in turns; the rest is slow."""
    combined = list(product(*variants))
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            *variant,
            marks=() if (turn, 0) == (number // every % len(combined), number % every) else pytest.mark.slow,
        )
        for number, case in enumerate(cases)
        for turn, variant in enumerate(combined)
    ]


def slow(*cases):
    """Cases for `make test-slow`: further variants of what another case checks, on keys that are no defaults."""
    return [pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=pytest.mark.slow) for case in cases]


def only(kept, cases):
    """All of `cases`, of which those that are not in `kept` are slow."""
    assert set(kept) <= set(cases)
    return [*kept, *slow(*(case for case in cases if case not in kept))]
