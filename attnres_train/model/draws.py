"""Initializers, each a function of standard normal noise of the tensor's shape. Nothing here imports torch."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Initializer = Callable[["Tensor"], "Tensor"]


def normal(std: float) -> Initializer:
    return lambda noise: noise * std


def uniform(low: float, high: float) -> Initializer:
    return lambda noise: low + (high - low) * ((1 + (noise * math.sqrt(0.5)).erf()) * 0.5)


def constant(values: float | Sequence[float]) -> Initializer:
    return lambda noise: noise.new_tensor(values).expand_as(noise)


def scaled(initializer: Initializer, factor: float) -> Initializer:
    return lambda noise: initializer(noise) * factor
