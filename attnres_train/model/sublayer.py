"""What every sublayer is given besides its input: `sublayer(rows, sequences, notes)` returns its output."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from attnres_train.model.attention.softmax import SoftmaxAttention
    from attnres_train.model.router import Router, Routing


class Documents(NamedTuple):
    """The documents of a microbatch's whole sequences, laid end to end."""

    numbers: Tensor  # [sequences, positions]: which one each token is in
    bounds: Tensor  # [documents + 1], int32
    host_bounds: Tensor

    @classmethod
    def starting_at(cls, starts: Tensor, device: torch.device) -> Documents:
        """`starts` is [sequences, positions], on the host. Every sequence starts a document too."""
        flat = starts.index_fill(1, torch.tensor(0), True).flatten()
        bounds = torch.cat([flat.nonzero().flatten(), torch.tensor([len(flat)])]).int()
        return cls(flat.cumsum(0).view(starts.shape).to(device), bounds.to(device), bounds)


class Sequences(NamedTuple):
    """How the rows, which are position-major, make up sequences."""

    batch: int
    documents: Documents | None = None  # if attention must stay within each


@dataclass
class Notes:
    """What sublayers report. A recomputed pass writes to notes of its own, which are dropped."""

    wants_logits: bool = False
    routings: dict[Router, Routing] = field(default_factory=dict)
    largest_logits: dict[SoftmaxAttention, Tensor] = field(default_factory=dict)  # for each of this rank's heads

    def update(self, other: Notes) -> None:
        self.routings |= other.routings
        self.largest_logits |= other.largest_logits
