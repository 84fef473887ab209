"""Quantile Balancing, from Kimi K3: each step sets the biases that would have given every expert an even share.

A token's cutoff is its (K+1)th largest score plus bias, and an expert's margin is its own score plus bias, less that
cutoff. So the expert takes the tokens whose margins are positive. Lowering its bias by the (1 - K/E) quantile of its
margins leaves K/E of them positive. The ranks find that quantile from the sum of their histograms.

Shapes: T tokens, E experts, K choices a token, N bins.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.moe.balancing import LoadBalancer
from attnres_train.model.moe.config import QUANTILE_BINS, MoEConfig
from attnres_train.model.moe.router import Routing, scores_of
from attnres_train.model.update_hook import ScaleRows

# The bins are even in the margin's signed square root. That makes them narrowest around zero, where the quantile of a
# balanced router lies, whether its scores are near one or near a thousandth.
_LARGEST_MARGIN = 2.0  # and so the furthest that a step moves a bias, before it is centred
_MIDDLE = QUANTILE_BINS // 2
_BINS_PER_ROOT = (_MIDDLE - 2) / _LARGEST_MARGIN**0.5
_TOKEN = 2**16  # the weight of one token. Integers give the same sums in any order


class QuantileBalancer(LoadBalancer):
    """Replaces the rule for the biases. The loads' metrics and the aux losses stay."""

    def __init__(self, sublayers: Sequence[Any], build: Builder) -> None:
        super().__init__(sublayers, build)
        self._histograms = self._counts.new_zeros(*self._counts.shape, QUANTILE_BINS)

    def begin_step(self) -> None:
        super().begin_step()
        self._histograms.zero_()

    def collect(self, reports: Mapping[int, Routing], aux: AuxOutputs) -> None:
        super().collect(reports, aux)
        for place, routing in reports.items():
            assert routing.logits is not None
            add_margins(self._histograms[place], routing.logits, self.sublayers[place].router.bias, self._config)

    def reduce(self) -> dict[str, Tensor]:
        all_reduce(self._histograms, self.groups.tp_cp_dp)
        return super().reduce()

    def after_update(self, scale_rows: ScaleRows) -> None:
        for sublayer, histogram in zip(self.sublayers, self._histograms, strict=True):
            bias = sublayer.router.bias
            moved = bias - even_margins(histogram, self._config)
            bias.copy_(moved - moved.mean())


def add_margins(histogram: Tensor, logits: Tensor, bias: Tensor, moe: MoEConfig) -> None:
    """Adds the margins of tokens with these logits [T, E] to `histogram` [E, N].

    A margin is shared between its two nearest bins. If it went into one alone, another layout's rounding could move it
    across an edge, and the bias by a whole bin.
    """
    lower_bins, upper_weights = _bins(logits, bias, moe)
    histogram[:, :-1].scatter_add_(1, lower_bins.T, _TOKEN - upper_weights.T)
    histogram[:, 1:].scatter_add_(1, lower_bins.T, upper_weights.T)


def even_margins(histogram: Tensor, moe: MoEConfig) -> Tensor:
    """Returns each expert's margin [E] above which it has an even share of the tokens, in float64."""
    cumulative = histogram.cumsum(1)
    tokens = cumulative[:, -1:] // _TOKEN
    # It aims at the middle of the first token that is left out. Between two tokens the sums are flat, and rounding
    # would decide at which end of that gap the search stops.
    target = (tokens - tokens * moe.top_k // moe.experts) * _TOKEN - _TOKEN // 2
    found = torch.searchsorted(cumulative, target)
    beyond = (cumulative.gather(1, found) - target).double() / histogram.gather(1, found)
    roots = (found + 0.5 - beyond - _MIDDLE).squeeze(1) / _BINS_PER_ROOT
    return roots * roots.abs()


@fusable()
def _bins(logits: Tensor, bias: Tensor, moe: MoEConfig) -> tuple[Tensor, Tensor]:
    """Returns the bin below each margin, and the weight that goes to the one above."""
    ranked = scores_of(logits, moe) + bias
    cutoffs = ranked.topk(moe.top_k + 1, dim=-1).values[:, -1:]
    # A step with NaNs is skipped later, but until then its bins must exist.
    margins = (ranked - cutoffs).nan_to_num().clamp(-_LARGEST_MARGIN, _LARGEST_MARGIN)
    places = (margins.sign() * margins.abs().sqrt() * (_BINS_PER_ROOT * _TOKEN)).round().long() + _MIDDLE * _TOKEN
    return places // _TOKEN, places % _TOKEN
