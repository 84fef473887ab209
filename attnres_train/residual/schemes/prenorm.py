"""The baseline: one stream, to which every sublayer adds its output."""

from collections.abc import Sequence

from torch import Tensor

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.fusion import fusable
from attnres_train.residual.scheme import Connection, RunSublayer, Scheme, normalise


class PreNorm(Scheme):
    """The usual residual connection: x + f(norm(x))."""

    def connect(self, state: DepthState, read: int) -> Connection:
        (stream,) = state.live
        return Connection(stream, lambda output: DepthState(live=(stream + output,)))

    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState:
        (stream,) = state.live
        output = run(segment[0], self.normalise(stream, self.weight(segment[0], "norm")))
        for sublayer in segment[1:]:
            stream, normed = add_and_norm(stream, output, self.weight(sublayer, "norm"), self.eps)
            output = run(sublayer, normed)
        return DepthState(live=(stream + output,))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        return [[1.0] * (read + 1) for read in range(len(coefficients))]


@fusable()
def add_and_norm(stream: Tensor, output: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = stream + output
    return total, normalise(total, gain, eps)
