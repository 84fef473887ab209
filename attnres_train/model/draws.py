"""Initial values, each as a function of standard normal noise of the tensor's shape."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Draw = Callable[[Tensor], Tensor]


def normal(std: float) -> Draw:
    return lambda noise: noise * std


def uniform(low: float, high: float) -> Draw:
    return lambda noise: low + (high - low) * torch.special.ndtr(noise)


def constant(values: float | Sequence[float]) -> Draw:
    return lambda noise: torch.tensor(values, dtype=noise.dtype).expand_as(noise)
