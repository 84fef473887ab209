"""The sigmoid top-k router, balanced as in DeepSeek-V3: by a bias, and by a small loss on each sequence.

Shapes: S positions, B sequences, T = S x B tokens, E experts, K choices a token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnres_parallel.fusion import fusable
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
        experts, top_k = self.config.experts, self.config.top_k
        by_sequence = self.scores(rows).view(-1, sequences, experts)
        choices, weights, counts, favoured, shares = _choose(by_sequence, self.bias, top_k, self.config.route_scale)
        # With the whole sequence's counts the loss is linear in the scores, so the ranks' shares add up.
        favoured, length = all_reduce(favoured, self.sequence_group), len(by_sequence) * self.sequence_group.size()
        imbalance = (favoured * shares).sum() * (experts / (top_k * length**2))
        return Routing(choices, weights.to(rows.dtype), counts, imbalance)

    def choose(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The choices and their weights alone, for inference."""
        choices, weights = _pick(self.scores(rows), self.bias, self.config.top_k, self.config.route_scale)
        return choices, weights.to(rows.dtype)

    def scores(self, rows: Tensor) -> Tensor:
        logits: Tensor = _WideProduct.apply(rows, self.weight)
        return logits.sigmoid()

    def rebalance(self, counts: Tensor) -> None:
        """Moves each bias one notch against its expert's load over a whole step."""
        self.bias += self.config.bias_rate * (counts.sum() - len(counts) * counts).sign()


@fusable()
def _choose(scores: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From scores [S, B, E]: the choices and their weights [T, K], and the counts [E].

    Then for the balance loss, each [B, E]: the counts without the bias, and the sums of the normalised scores.
    """
    choices, weights = _pick(scores, bias, top_k, scale)
    favourites = scores.detach().topk(top_k, dim=-1, sorted=False).indices
    counts, favoured = _count(choices, len(bias)).sum(0), _count(favourites, len(bias))
    return choices.flatten(0, 1), weights.flatten(0, 1), counts, favoured, _normalised(scores).sum(0)


@fusable()
def _pick(scores: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    # The bias steers the choice, but never weighs an expert's output.
    choices = (scores.detach() + bias).topk(top_k, dim=-1, sorted=False).indices
    return choices, _normalised(scores.gather(-1, choices)) * scale


def _count(choices: Tensor, experts: int) -> Tensor:
    """[S, B, K] -> [B, E]. `bincount` would wait for the device."""
    by_sequence = choices.transpose(0, 1).flatten(1)
    return by_sequence.new_zeros(len(by_sequence), experts).scatter_add_(1, by_sequence, torch.ones_like(by_sequence))


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class _WideProduct(torch.autograd.Function):
    """Logits in float32, since bf16 would tie experts, without saving a float32 copy of the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if rows.is_cpu or rows.dtype == torch.float32:
            return rows.float() @ weight.float().T
        return torch.mm(rows, weight.T, out_dtype=torch.float32)  # the same sums, on tensor cores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(rows.dtype)
        return gradient @ weight, gradient.T @ rows
