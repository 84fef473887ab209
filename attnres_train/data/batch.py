"""The tokens of one step, as the data gives them to the model."""

from typing import NamedTuple

import torch
from torch import Tensor

UNSCORED = -100  # a label that adds nothing to the loss or to the token count


class Batch(NamedTuple):
    """Each is [sequences, positions]."""

    tokens: Tensor
    labels: Tensor  # the token that follows
    starts: Tensor  # true at a document's first token, if `data.separate_documents` asks for it


def blank_batch(sequences: int, positions: int, vocab_size: int) -> Batch:
    """Nothing in it is scored. Its tokens differ, since equal ones would all go to the same experts."""
    tokens = torch.arange(sequences * positions).view(sequences, positions) % vocab_size
    return Batch(tokens, torch.full_like(tokens, UNSCORED), starts=torch.zeros_like(tokens, dtype=torch.bool))
