"""DenseFormer (Pagliardini et al., 2024): learned scalars over the embedding and all earlier outputs.

They start at one, which is PreNorm.
"""

from collections.abc import Sequence

from torch import Tensor

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_train.model.draws import constant
from attnres_train.residual.scheme import Connection, Scheme, Weight
from attnres_train.residual.sums import weighted_sum


class DenseFormer(Scheme):
    """Mixes all earlier outputs, with weights that do not depend on the token."""

    def weights(self, read: int) -> dict[str, Weight]:
        return super().weights(read) | {"depth_scales": Weight((read + 1,), Role.SMALL, constant(1.0))}

    def carried(self, depth: int) -> Carried:
        return Carried(blocks=tuple(range(depth + 1)))

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(blocks={0: embedding})

    def connect(self, state: DepthState, read: int) -> Connection:
        scales = self.weight(read, "depth_scales")
        total = weighted_sum(scales.view(-1, 1, 1), list(state.blocks.values()))
        return Connection(total, lambda output: DepthState(state.blocks | {read + 1: output}), scales.unsqueeze(0))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        return list(coefficients)
