"""The sigmoid top-k router, balanced as in DeepSeek-V3: by a bias, and by a small loss on each sequence.

Shapes: T tokens (position-major), B sequences, E experts, K choices a token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnres_parallel.groups import all_reduce
from attnres_train.model.builder import Builder


class Routing(NamedTuple):
    choices: Tensor  # [T, K]
    weights: Tensor  # [T, K]
    counts: Tensor  # [E], integers
    imbalance: Tensor  # this rank's share of the sum over the sequences; an even sequence gives 1


class Router(nn.Module):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.name, self.config, self.sequence_group = name, build.model.moe, build.groups.sequence
        self.weight = build.table(name, self.config.experts)
        self.bias = torch.zeros(self.config.experts, dtype=torch.float32, device=build.groups.device)

    def forward(self, rows: Tensor, sequences: int) -> Routing:
        """Changes nothing, so that neither evaluation nor recomputation can move the bias."""
        scores = self.scores(rows)
        # The bias steers the choice, but never weighs an expert's output.
        choices = (scores.detach() + self.bias).topk(self.config.top_k, dim=-1).indices
        weights = _normalised(scores.gather(-1, choices)) * self.config.route_scale
        counts = self._count(choices.view(1, -1))[0]
        return Routing(choices, weights.to(rows.dtype), counts, self._imbalance(scores, sequences))

    def scores(self, rows: Tensor) -> Tensor:
        logits: Tensor = _WideProduct.apply(rows, self.weight)
        return logits.sigmoid()

    def rebalance(self, counts: Tensor) -> None:
        """Moves each bias one notch against its expert's load over a whole step."""
        self.bias += self.config.bias_rate * (counts.sum() - len(counts) * counts).sign()

    def _imbalance(self, scores: Tensor, sequences: int) -> Tensor:
        experts, top_k = self.config.experts, self.config.top_k
        by_sequence = scores.view(-1, sequences, experts).transpose(0, 1)  # [B, S, E]
        favourites = by_sequence.detach().topk(top_k, dim=-1).indices.flatten(1)
        counts = all_reduce(self._count(favourites), self.sequence_group)
        length = by_sequence.shape[1] * self.sequence_group.size()
        # With the whole sequence's counts the loss is linear in the scores, so the ranks' shares add up.
        return (counts * _normalised(by_sequence).sum(1)).sum() * (experts / (top_k * length**2))

    def _count(self, choices: Tensor) -> Tensor:
        # `bincount` would wait for the device.
        counts = choices.new_zeros(len(choices), self.config.experts)
        return counts.scatter_add_(1, choices, torch.ones_like(choices))


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class _WideProduct(torch.autograd.Function):
    """Logits in float32, since bf16 would tie experts, without saving a float32 copy of the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(rows.dtype)
        return gradient @ weight, gradient.T @ rows
