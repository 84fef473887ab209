"""The top-k router. `balancing.py` keeps its experts' loads even.

Shapes: S positions, B sequences, T = S x B tokens, E experts, K choices a token.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.builder import Builder
from attnres_train.model.moe.config import MoEConfig
from attnres_train.model.shapes import ParameterSpec


class Routing(NamedTuple):
    """A router's decisions for this rank's tokens, and what the load-balancing aux loss needs of them."""

    choices: Tensor  # [T, K], int16
    weights: Tensor  # [T, K]
    counts: Tensor  # [E], integers
    favoured: Tensor  # [B, E]: the counts that there would be without the bias
    shares: Tensor  # [B, E]: the sums of the normalised scores
    entropy: Tensor  # of those scores, summed over the tokens; without gradient
    z_loss: Tensor | None = None  # the sum over the tokens, if it has a weight
    logits: Tensor | None = None  # [T, E], without gradient, for Quantile Balancing


class Router(nn.Module):
    """Picks each token's experts. With `chooses_shared`, every token also takes expert E, with a weight of one."""

    def __init__(
        self, layer: str, weight: ParameterSpec, config: MoEConfig, build: Builder, chooses_shared: bool
    ) -> None:
        super().__init__()
        self.chooses_shared = chooses_shared
        self.config = config
        self.linear = build.backend.linear
        self.weight = build.parameter([layer], weight)
        self.bias = torch.zeros(self.config.experts, dtype=torch.float32, device=build.groups.device)

    def forward(self, hidden_states: Tensor, sequences: int) -> Routing:
        """Changes nothing, so that neither evaluation nor recomputation can move the bias."""
        logits = self.logits(hidden_states).view(-1, sequences, self.config.experts)
        routing = Routing(*_route(logits, self.bias, self.config, self.chooses_shared, hidden_states.dtype))
        if self.config.balancing == "quantile":
            routing = routing._replace(logits=logits.detach().flatten(0, 1))
        return routing._replace(z_loss=_z_loss(logits)) if self.config.z_loss else routing

    def choose(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """The choices and their weights alone, for inference."""
        choices, weights = _pick(self.logits(hidden_states), self.bias, self.config)
        return choices, weights.to(hidden_states.dtype)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """In float32, since bf16 would tie experts."""
        return self.linear.in_float32(hidden_states, self.weight)


@fusable()
def _route(logits: Tensor, bias: Tensor, moe: MoEConfig, with_shared: bool, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Returns the fields of a `Routing`, from logits [S, B, E]."""
    choices, weights = _pick(logits, bias, moe)
    favourites = logits.detach().topk(moe.top_k, dim=-1, sorted=False).indices
    if with_shared:
        choices = pad(choices, (0, 1), value=len(bias))
        weights = pad(weights, (0, 1), value=1.0)
    counts = _count(choices, len(bias) + with_shared).sum(0)
    favoured = _count(favourites, len(bias))
    shares = _normalised(logits, moe)
    return (
        choices.flatten(0, 1).short(),
        weights.flatten(0, 1).to(dtype),
        counts,
        favoured,
        shares.sum(0),
        torch.special.entr(shares.detach()).sum(),
    )


def scores_of(logits: Tensor, moe: MoEConfig) -> Tensor:
    return logits.sigmoid() if moe.score == "sigmoid" else logits.softmax(-1)


@fusable()
def _z_loss(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1).square().sum()


@fusable()
def _pick(logits: Tensor, bias: Tensor, moe: MoEConfig) -> tuple[Tensor, Tensor]:
    scores = scores_of(logits, moe)
    ranked = scores.detach() + bias  # the bias steers the choice, but never weighs an expert's output
    if moe.top_groups < moe.groups:
        by_group = ranked.unflatten(-1, (moe.groups, -1))
        merits = by_group.topk(2, dim=-1).values.sum(-1, keepdim=True)
        best = merits.topk(moe.top_groups, dim=-2, sorted=False).indices
        ranked = (by_group + torch.full_like(merits, -torch.inf).scatter(-2, best, 0.0)).flatten(-2)
    choices = ranked.topk(moe.top_k, dim=-1, sorted=False).indices
    weights = _normalised(logits.gather(-1, choices), moe) if moe.renormalise else scores.gather(-1, choices)
    return choices, weights * moe.route_scale


def _count(choices: Tensor, experts: int) -> Tensor:
    """[S, B, K] -> [B, E]. `bincount` would wait for the device."""
    by_sequence = choices.transpose(0, 1).flatten(1)
    return by_sequence.new_zeros(len(by_sequence), experts).scatter_add_(1, by_sequence, torch.ones_like(by_sequence))


def _normalised(logits: Tensor, moe: MoEConfig) -> Tensor:
    """The scores over their sum, even where they would all underflow."""
    return (logsigmoid(logits) if moe.score == "sigmoid" else logits).softmax(-1)
