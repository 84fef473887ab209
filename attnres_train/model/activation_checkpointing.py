"""Trades arithmetic for memory."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from torch.utils.checkpoint import checkpoint

P = ParamSpec("P")
R = TypeVar("R")


def recomputed(function: Callable[P, R], enabled: bool) -> Callable[P, R]:
    """`function`, keeping only its arguments for the backward pass. It runs twice: no side effects."""
    if not enabled:
        return function
    # The model draws no random numbers, so there is no generator to save.
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
