"""From logits to tokens. Shapes: B sequences, V ids."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, draws: list[float]) -> Tensor:
        """[B, V] -> [B], given a uniform number in [0, 1) for each sequence."""
        if not self.temperature:
            return logits.argmax(-1)
        logits, ids = logits.sort(dim=-1, descending=True, stable=True)
        logits = logits[:, : self.top_k].double()
        bounds = ((logits - logits[:, :1]) / self.temperature).softmax(-1).cumsum(-1)
        # The nucleus ends with the token that takes the sum to top_p.
        last = (bounds < self.top_p * bounds[:, -1:]).sum(-1, keepdim=True)
        targets = torch.tensor(draws, dtype=bounds.dtype, device=bounds.device).unsqueeze(1) * bounds.gather(1, last)
        return ids.gather(1, (bounds <= targets).sum(-1, keepdim=True).minimum(last)).squeeze(1)
