"""Stands in for the other pipeline ranks, while a rank compiles its stages."""

import torch
from torch import Tensor

from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.p2p import P2PCommunicator
from attnres_parallel.pipeline.plan import Plan


class MadeUpNeighbours(P2PCommunicator):
    """Drops what a pass sends, and gives the next one noise. Zeros would send every token to the same experts."""

    def __init__(self, plan: Plan, real: P2PCommunicator) -> None:
        super().__init__(real._groups, real._shape, real._dtype)
        self._stages = plan.stages
        self._generator = torch.Generator(self._groups.device).manual_seed(0)

    def put(self, consumer: Compute, tensors: list[Tensor]) -> None:
        pass

    def take(self, consumer: Compute, leaving: int = 0) -> list[Tensor]:
        receiver = self._stages[consumer.stage if consumer.kind is Pass.FORWARD else consumer.stage + 1]
        return [
            torch.randn(self._shape, dtype=self._dtype, device=self._groups.device, generator=self._generator)
            for _ in range(len(receiver.received) + receiver.live)
        ]
