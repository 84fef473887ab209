from typing import NamedTuple

from torch import Tensor

UNSCORED = -100  # a label that adds nothing to the loss or to the token count


class Batch(NamedTuple):
    """Both are [sequences, positions]. A label is the token that follows."""

    tokens: Tensor
    labels: Tensor
