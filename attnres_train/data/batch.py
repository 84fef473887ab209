"""The tokens of one step, as the data gives them to the model."""

from typing import NamedTuple

from torch import Tensor

UNSCORED = -100  # a label that adds nothing to the loss or to the token count


class Batch(NamedTuple):
    """Each is [sequences, positions]."""

    tokens: Tensor
    labels: Tensor  # the token that follows
    starts: Tensor  # true at a document's first token, if `data.separate_documents` asks for it
