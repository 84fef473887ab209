"""The baseline: one stream, to which every sublayer adds its output."""

from collections.abc import Sequence

from attnres_parallel.pipeline.state import DepthState
from attnres_train.residual.scheme import Connection, Scheme


class PreNorm(Scheme):
    def connect(self, state: DepthState, read: int) -> Connection:
        (stream,) = state.live
        return Connection(stream, lambda output: DepthState(live=(stream + output,)))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        return [[1.0] * (read + 1) for read in range(len(coefficients))]
