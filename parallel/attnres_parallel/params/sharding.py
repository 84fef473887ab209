"""Every parameter declares here, once, what it is a shard of.

A *logical tensor* is a vector or matrix of the whole model, with a name and shape that no layout changes.
A parameter is this rank's shards of one or more of them, back to back: a fused QKV weight holds three, a
stack of experts many. Initialisation, gradient reduction, the norm, Muon and checkpoints all read this.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from attnres_parallel.roles import Role
from attnres_parallel.runtime.groups import Groups


@dataclass(frozen=True)
class LogicalTensor:
    """A tensor of the whole model, under its global name."""

    name: str
    shape: tuple[int, ...]
    initializer: Callable[[Tensor], Tensor]  # the initial values, from standard normal noise
    split_axis: int | None = None  # the axis that tensor parallelism splits
    heads: int = 1  # equal blocks of rows, which an optimizer may treat as matrices of their own


class Shard(NamedTuple):
    """A box within a named tensor of the whole model."""

    name: str
    full_shape: tuple[int, ...]
    start: tuple[int, ...]
    values: Tensor
    is_optional: bool = False  # a checkpoint may lack it, and the values then stay

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.values.shape, strict=True))


@dataclass(frozen=True, eq=False)
class ShardedParameter:
    """A parameter of this rank, with the logical tensors that it holds shards of."""

    parameter: nn.Parameter
    parts: tuple[LogicalTensor, ...]
    role: Role
    replicas: ProcessGroup  # the ranks that hold this same shard, and whose gradients add up
    tied: bool  # the other end of the pipeline uses it too
    stage: int
    flops: int  # of its gradient's GEMM, for one token
    allows_fp8: bool
    lr_scale: float  # a factor on its learning rate


class ParameterStore:
    """Makes a rank's parameters, without values: `ParamAndGradBuffer` gives them memory, and their owners fill them."""

    def __init__(self, groups: Groups, dtype: torch.dtype) -> None:
        self.groups = groups
        self.dtype = dtype
        self.declared: list[ShardedParameter] = []
        self._by_name: dict[str, ShardedParameter] = {}

    def declare(
        self,
        parts: Sequence[LogicalTensor],
        role: Role,
        stage: int,
        *,
        experts: int = 0,
        tied: bool = False,
        flops: int = 0,
        allows_fp8: bool = False,
        lr_scale: float = 1,
    ) -> nn.Parameter:
        """The parts are joined along their first axis, then folded into `experts` equal slices if given."""
        existing = self._by_name.get(parts[0].name)
        if existing and tied and existing.tied:
            return existing.parameter
        shapes = [self.local_shape(part) for part in parts]
        if len({(part.split_axis, shape[1:]) for part, shape in zip(parts, shapes, strict=True)}) != 1:
            raise ValueError(f"{[part.name for part in parts]} differ in width or split, and cannot be fused")

        rows = sum(shape[0] for shape in shapes)
        shape = (experts, rows // experts, *shapes[0][1:]) if experts else (rows, *shapes[0][1:])
        placeholder = torch.empty((), dtype=self.dtype, device=self.groups.device).expand(shape)
        if experts:
            replicas = self.groups.expert_dp
        else:
            replicas = self.groups.tp_cp_dp if parts[0].split_axis is None else self.groups.dp_cp
        declared = ShardedParameter(
            nn.Parameter(placeholder), tuple(parts), role, replicas, tied, stage, flops, allows_fp8, lr_scale
        )
        for part in parts:
            if self._by_name.setdefault(part.name, declared) is not declared:
                raise ValueError(f"{part.name} is declared twice")
        self.declared.append(declared)
        return declared.parameter

    def local_shape(self, logical: LogicalTensor) -> tuple[int, ...]:
        ranks = self.groups.tp.size()
        return tuple(size // ranks if axis == logical.split_axis else size for axis, size in enumerate(logical.shape))

    def local_start(self, logical: LogicalTensor) -> tuple[int, ...]:
        rank = self.groups.tp.rank()
        shape = self.local_shape(logical)
        return tuple(rank * size if axis == logical.split_axis else 0 for axis, size in enumerate(shape))

    def shards(self, declared: ShardedParameter, values: Tensor, prefix: str = "") -> list[Shard]:
        """Views of `values`, which is laid out like the parameter: one for each of its logical tensors."""
        shapes = [self.local_shape(part) for part in declared.parts]
        pieces = values.detach().view(-1).split([math.prod(shape) for shape in shapes])
        return [
            Shard(prefix + part.name, part.shape, self.local_start(part), piece.view(shape))
            for part, shape, piece in zip(declared.parts, shapes, pieces, strict=True)
        ]

    def check_complete(self, module: nn.Module) -> None:
        known = {id(declared.parameter) for declared in self.declared}
        for name, parameter in module.named_parameters():
            if id(parameter) not in known:
                raise ValueError(f"{name} has not declared its sharding: make it with ParameterStore.declare")
