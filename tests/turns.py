"""Keeps a matrix of cases short by default, and whole among the slow tests."""

from itertools import product

import pytest


def in_turns(cases, *variants):
    """Every case with every variant. `make test` runs each case with one, in turns; the others are marked slow."""
    combined = list(product(*variants))
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            *variant,
            marks=() if turn == number % len(combined) else pytest.mark.slow,
        )
        for number, case in enumerate(cases)
        for turn, variant in enumerate(combined)
    ]
