"""Highway networks (Srivastava et al., 2015): a gate on each channel trades the stream for the output."""

from collections.abc import Sequence

import torch

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_train.model.draws import constant
from attnres_train.residual.scheme import Connection, Scheme, Weight


class Highway(Scheme):
    """One stream, which each sublayer replaces in part."""

    def weights(self, read: int) -> dict[str, Weight]:
        gate = {
            "highway_gate": Weight((self.hidden, self.hidden), Role.MATRIX, constant(0.0)),
            "highway_bias": Weight((self.hidden,), Role.SMALL, constant(-2.0)),  # at first, mostly carry
        }
        return super().weights(read) | (gate if read < self.sublayers else {})

    def connect(self, state: DepthState, read: int) -> Connection:
        (stream,) = state.live
        if read == self.sublayers:
            return Connection(stream, lambda _: state)
        logits = torch.addmm(
            self.weight(read, "highway_bias"), self.normalise(stream), self.weight(read, "highway_gate").T
        )
        gate = logits.sigmoid()
        return Connection(stream, lambda output: DepthState(live=(stream.lerp(output, gate),)), gate.view(-1, 1))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        rows = [[1.0]]
        for (gate,) in coefficients[:-1]:
            rows.append([*((1 - gate) * weight for weight in rows[-1]), gate])
        return rows
