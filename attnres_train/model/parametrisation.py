"""Scales initial values and learning rates in the manner of muP, so that one `optim.lr` suits all widths and depths.

The forward pass has no multipliers, so the model exports as any other. muP's multiplier on the logits is the gain of
the last norm, and its multiplier on each residual branch is the size of that branch's last matrix.
"""

from dataclasses import dataclass
from typing import NamedTuple

from attnres_parallel.roles import Role
from attnres_train.model.architecture import Architecture
from attnres_train.model.shapes import ParameterSpec


class Scales(NamedTuple):
    """The factors on one parameter's initial values and on its learning rate."""

    initial: float = 1
    rate: float = 1


@dataclass(frozen=True)
class Parametrisation:
    """Without a base width and a base depth it scales nothing."""

    base_width: int | None = None
    base_layers: int | None = None
    is_muon: bool = False
    is_per_head: bool = False

    def scales(self, parameter: ParameterSpec, model: Architecture) -> Scales:
        initial, rate = self._by_width(parameter, model)
        depth = self.base_layers / model.layers if self.base_layers and parameter.feeds == "residual" else 1
        return Scales(initial * depth, rate * depth)

    def _by_width(self, parameter: ParameterSpec, model: Architecture) -> Scales:
        if not self.base_width:
            return Scales()
        fan_in = next(iter(parameter.shapes.values()))[-1]
        ratio = self.base_width / fan_in
        if parameter.feeds == "head":
            return Scales(ratio, ratio)
        # AdamW moves every element by about the rate, so a sum over the inputs moves by the rate times their number.
        if parameter.role is Role.QUERY:
            return Scales(1, ratio if fan_in == model.hidden else 1)  # static logits meet no key
        if parameter.role is Role.TABLE:  # a router
            return Scales(ratio**0.5, ratio)
        if parameter.role is Role.MATRIX:
            # Muon's updates have full rank, so they add up as noise does. A head's rank does not grow with the width.
            has_full_rank = self.is_muon and not (self.is_per_head and parameter.heads)
            return Scales(ratio**0.5, ratio**0.5 if has_full_rank else ratio)
        return Scales()
