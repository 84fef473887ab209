"""A group of sources, as both forms of phase 1 take it in one launch.

Shapes: T tokens, N sources in a group, S reads.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

GROUP = 16  # the rows of a tensor-core tile


class Group(NamedTuple):
    """Up to 16 sources, and what backward needs of them."""

    sources: Sequence[Tensor]
    logit: Tensor  # [T, S, N]
    rstd: Tensor  # [T, N]


class Reads(NamedTuple):
    """Phase 1's result over the groups so far."""

    mixes: Sequence[Tensor]
    lse: Tensor  # [S, T]


def pointers(tensors: Sequence[Tensor | None], filler: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """Exactly 16 tensors. The kernels mask out the rows that hold `filler`, by default the first tensor."""
    filler = tensors[0] if filler is None else filler
    present = tuple(filler if tensor is None else tensor for tensor in tensors)
    return present + (filler,) * (GROUP - len(present))


def bits(tensors: Sequence[Tensor | None]) -> int:
    return sum(1 << row for row, tensor in enumerate(tensors) if tensor is not None)
