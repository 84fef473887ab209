"""What the modules of one stage are built from: the configuration, the groups, and declared parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from attnres_parallel.params.sharding import LogicalTensor, ParameterStore
from attnres_parallel.roles import Role
from attnres_parallel.runtime.groups import Groups
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.architecture import Architecture, Recompute
from attnres_train.model.backend.plain import Backend
from attnres_train.model.draws import normal, scaled
from attnres_train.model.parametrisation import Parametrisation
from attnres_train.model.shapes import ParameterSpec


@dataclass(frozen=True)
class Builder:
    """Declares the parameters of one stage's modules, and carries what else they are built from."""

    model: Architecture
    recompute: Recompute
    store: ParameterStore
    backend: Backend
    stage: int
    fast_paths: FastPaths = frozenset()
    qk_clip: float | None = None
    parametrisation: Parametrisation = Parametrisation()  # noqa: RUF009

    @property
    def groups(self) -> Groups:
        return self.store.groups

    def table(self, name: str, rows: int, split_axis: int | None = None, tied: bool = False) -> nn.Parameter:
        logical = LogicalTensor(name, (rows, self.model.hidden), normal(self.model.init_std), split_axis)
        flops = ParameterSpec({name: logical.shape}).flops
        return self.store.declare([logical], Role.TABLE, self.stage, tied=tied, flops=flops)

    def parameter(self, owners: Sequence[str], spec: ParameterSpec) -> nn.Parameter:
        """Each owner is a prefix of the tensors' global names. Experts have one each, and others one in all."""
        scales = self.parametrisation.scales(spec, self.model)
        initializer = scaled(spec.initializer or normal(self.model.init_std), scales.initial)
        parts = [
            LogicalTensor(f"{owner}.{name}", shape, initializer, spec.split_axis, spec.heads.get(name, 1))
            for owner in owners
            for name, shape in spec.shapes.items()
        ]
        experts = len(owners) if spec.experts else 0
        allows_fp8 = spec.allows_fp8 and spec.role is Role.MATRIX
        return self.store.declare(
            parts, spec.role, self.stage, experts=experts, flops=spec.flops, allows_fp8=allows_fp8, lr_scale=scales.rate
        )
