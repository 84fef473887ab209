"""What the modules of one stage are built from: the configuration, the groups, and declared parameters."""

from dataclasses import dataclass

from torch import nn

from attnres_parallel.groups import Groups
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Logical, ParameterStore
from attnres_train.backend.plain import Backend
from attnres_train.config.fast_paths import FastPaths
from attnres_train.model.config import ModelConfig, Recompute
from attnres_train.model.draws import Draw, constant, normal


@dataclass(frozen=True)
class Builder:
    model: ModelConfig
    recompute: Recompute
    store: ParameterStore
    backend: Backend
    stage: int
    fast_paths: FastPaths = frozenset()

    @property
    def groups(self) -> Groups:
        return self.store.groups

    def tensor(
        self, name: str, shape: tuple[int, ...], role: Role, draw: Draw, split_axis: int | None = None
    ) -> nn.Parameter:
        return self.store.declare([Logical(name, shape, draw, split_axis)], role, self.stage)

    def gain(self, name: str, width: int) -> nn.Parameter:
        return self.tensor(name, (width,), Role.SMALL, constant(1.0))

    def table(self, name: str, rows: int, split_axis: int | None = None, tied: bool = False) -> nn.Parameter:
        logical = Logical(name, (rows, self.model.hidden), normal(self.model.init_std), split_axis)
        return self.store.declare([logical], Role.TABLE, self.stage, tied=tied)

    def matrices(
        self,
        shapes: dict[str, tuple[int, int]],
        split_axis: int | None = None,
        experts: int = 0,
        role: Role = Role.MATRIX,
    ) -> nn.Parameter:
        """One parameter that fuses the named [outputs, inputs] matrices."""
        parts = [Logical(name, shape, normal(self.model.init_std), split_axis) for name, shape in shapes.items()]
        return self.store.declare(parts, role, self.stage, experts=experts)
