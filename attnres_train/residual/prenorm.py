"""The baseline: one stream, to which every sublayer adds its output."""

from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import RunSublayer, Scheme


class PreNorm(Scheme):
    @staticmethod
    def carried(config: ResidualConfig, sublayers: int, depth: int) -> Carried:
        return Carried(live=1)

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(live=(embedding,))

    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState:
        (stream,) = state.live
        for sublayer in segment:
            stream = stream + run(sublayer, self._read(sublayer, stream))
        return DepthState(live=(stream,))

    def finish(self, state: DepthState) -> Tensor:
        return self._read(self.sublayers, *state.live)

    def _read(self, read: int, stream: Tensor) -> Tensor:
        return rms_norm(stream, stream.shape[-1:], self.norms[str(read)], self.eps)
