"""Where documents begin within packed sequences, for the kernels that keep them apart."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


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
