"""What the modules of one stage are built from: the configuration, the groups, and declared parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from attnres_parallel.params.draws import normal
from attnres_parallel.params.sharding import LogicalTensor, ParameterStore
from attnres_parallel.roles import Role
from attnres_parallel.runtime.groups import Groups
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.architecture import Recompute
from attnres_train.model.backend.plain import Backend
from attnres_train.model.config import ModelConfig
from attnres_train.model.shapes import ParameterSpec


@dataclass(frozen=True)
class Builder:
    """Declares the parameters of one stage's modules, and carries what else they are built from."""

    model: ModelConfig
    recompute: Recompute
    store: ParameterStore
    backend: Backend
    stage: int
    fast_paths: FastPaths = frozenset()

    @property
    def groups(self) -> Groups:
        return self.store.groups

    def table(self, name: str, rows: int, split_axis: int | None = None, tied: bool = False) -> nn.Parameter:
        logical = LogicalTensor(name, (rows, self.model.hidden), normal(self.model.init_std), split_axis)
        return self.store.declare([logical], Role.TABLE, self.stage, tied=tied)

    def parameter(self, owners: Sequence[str], spec: ParameterSpec) -> nn.Parameter:
        """Each owner is a prefix of the tensors' global names. Experts have one each, and others one in all."""
        draw = spec.draw or normal(self.model.init_std)
        parts = [
            LogicalTensor(f"{owner}.{name}", shape, draw, spec.split_axis)
            for owner in owners
            for name, shape in spec.shapes.items()
        ]
        return self.store.declare(parts, spec.role, self.stage, experts=len(owners) if spec.experts else 0)
