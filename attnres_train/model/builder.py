"""What the modules of one stage are built from: the configuration, the groups, and declared parameters."""

from dataclasses import dataclass

from torch import nn

from attnres_parallel.groups import Groups
from attnres_parallel.linear import WeightGradientQueue
from attnres_parallel.sharding import Logical, ParameterStore, Role
from attnres_train.model.config import ModelConfig, Recompute


@dataclass(frozen=True)
class Builder:
    model: ModelConfig
    recompute: Recompute
    store: ParameterStore
    weight_gradients: WeightGradientQueue
    stage: int

    @property
    def groups(self) -> Groups:
        return self.store.groups

    def gain(self, name: str, width: int) -> nn.Parameter:
        return self.store.declare([Logical(name, (width,), mean=1.0)], Role.GAIN, self.stage)

    def query(self, name: str, width: int) -> nn.Parameter:
        return self.store.declare([Logical(name, (width,))], Role.QUERY, self.stage)

    def table(self, name: str, rows: int, split_axis: int | None = None, tied: bool = False) -> nn.Parameter:
        logical = Logical(name, (rows, self.model.hidden), std=self.model.init_std, split_axis=split_axis)
        return self.store.declare([logical], Role.TABLE, self.stage, tied=tied)

    def matrices(
        self, shapes: dict[str, tuple[int, int]], split_axis: int | None = None, experts: int = 0
    ) -> nn.Parameter:
        """One parameter that fuses the named [outputs, inputs] matrices."""
        std = self.model.init_std
        parts = [Logical(name, shape, std=std, split_axis=split_axis) for name, shape in shapes.items()]
        return self.store.declare(parts, Role.MATRIX, self.stage, experts=experts)
