"""LayerScale (Touvron et al., 2021): each output is scaled, channel by channel, before it joins the stream."""

from collections.abc import Sequence

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_train.model.draws import constant
from attnres_train.residual.scheme import Connection, Scheme, Weight


class LayerScale(Scheme):
    """One stream, with a learned scale on each output."""

    def scale(self) -> Weight:
        return Weight((self.hidden,), Role.SMALL, constant(0.1))

    def weights(self, read: int) -> dict[str, Weight]:
        return super().weights(read) | ({"output_scale": self.scale()} if read < self.sublayers else {})

    def connect(self, state: DepthState, read: int) -> Connection:
        (stream,) = state.live
        if read == self.sublayers:
            return Connection(stream, lambda _: state)
        scale = self.weight(read, "output_scale")
        return Connection(stream, lambda output: DepthState(live=(stream + scale * output,)), scale.unsqueeze(1))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        return [[1.0, *(scale for (scale,) in coefficients[:read])] for read in range(len(coefficients))]
