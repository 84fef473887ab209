"""DeepSpeed's flat partitions, seen as parts of logical tensors.

Stages 1 and 2 lay a group's parameters end to end and cut that evenly. Stage 3 cuts each parameter evenly.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.params.matrices import Matrix, WholeMatrices
from attnres_parallel.params.optimizer_shard import OptimizerShard, boxes, cut
from attnres_parallel.params.sharding import ShardedParameter
from attnres_parallel.runtime.groups import Groups


class Partition(OptimizerShard):
    """This rank's ZeRO partition of one of DeepSpeed's parameter groups."""

    def __init__(
        self,
        members: Sequence[ShardedParameter],
        master: Tensor,
        find_gradients: Callable[[], Tensor],
        cuts_each: bool,
        groups: Groups,
    ) -> None:
        self.role = members[0].role
        self.lr_scale = members[0].lr_scale
        self.is_copy = False
        self.master = master.detach()
        self._groups = groups
        self._find_gradients = find_gradients
        group = groups.world
        self.forget_gradients()

        self._matrices: list[Matrix] = []
        offset = 0
        for run in [[member] for member in members] if cuts_each else [members]:
            size = sum(math.prod(logical.shape) for member in run for logical in member.parts)
            at = 0
            share = -(-size // group.size()) if cuts_each else len(master)
            for logical in (logical for member in run for logical in member.parts):
                self._matrices.append(Matrix(logical, logical.shape, cut(at, math.prod(logical.shape), share, offset)))
                at += math.prod(logical.shape)
            offset += share
        if offset != len(master):
            raise RuntimeError(f"DeepSpeed made a partition of {len(master)} elements, where {offset} were expected")
        self.pieces = [
            piece
            for logical, shape, parts in self._matrices
            for piece in boxes(logical, [0] * len(shape), shape, parts, group.rank())
        ]

    @property
    def owned_gradients(self) -> Tensor:
        return self._gradients

    def collect_gradients(self) -> None:
        """Once DeepSpeed has reduced a step's last microbatch."""
        self._gradients = self._find_gradients()

    def forget_gradients(self) -> None:
        """Some stages make a new buffer for each step, and the old one must be free by then."""
        self._gradients = self.master.new_empty(0)

    def whole_matrices(self, elements: int) -> WholeMatrices:
        return WholeMatrices(self._matrices, elements, self._groups.world, self._groups.tp)


def find_partitions(optimizer: Any, declared: Sequence[ShardedParameter], groups: Groups) -> list[Partition]:
    """`optimizer` is the one that DeepSpeed made. It has three kinds, which name the same things differently."""
    is_stage_3 = hasattr(optimizer, "fp32_partitioned_groups_flat")
    if is_stage_3:
        members = optimizer.fp16_groups
        masters = optimizer.fp32_partitioned_groups_flat
        find = _stage_3_gradients
    elif hasattr(optimizer, "single_partition_of_fp32_groups"):
        members = optimizer.bit16_groups
        masters = optimizer.single_partition_of_fp32_groups
        find = _stage_2_gradients
    else:  # stage 1 in bf16, without offload
        members = optimizer.bf16_groups
        masters = optimizer.fp32_groups_flat_partition
        find = _bf16_gradients
    by_parameter = {sharded.parameter: sharded for sharded in declared}
    return [
        Partition(
            [by_parameter[member] for member in group_members], master, partial(find, optimizer, i), is_stage_3, groups
        )
        for i, (group_members, master) in enumerate(zip(members, masters, strict=True))
    ]


def _stage_3_gradients(optimizer: Any, index: int) -> Tensor:
    if optimizer.offload_optimizer:
        means: Tensor = optimizer.fp32_partitioned_groups_flat[index].grad
    else:
        means = optimizer.grad_partitions_flat_buffer.split(optimizer.fp16_partitioned_groups_flat_numel)[index]
    # This stage cannot sum. Scaling the loss instead would round bf16 gradients differently at each world size.
    return means.mul_(optimizer.partition_count)


def _stage_2_gradients(optimizer: Any, index: int) -> Tensor:
    """It serves stage 1 too."""
    if optimizer.cpu_offload:
        sums: Tensor = optimizer.single_partition_of_fp32_groups[index].grad
    elif hasattr(parts := optimizer.averaged_gradients[index], "flat_partition"):
        sums = parts.flat_partition
    else:
        sums = torch.cat([part.flatten() for part in parts])
    return sums


def _bf16_gradients(optimizer: Any, index: int) -> Tensor:
    return optimizer.fp32_groups_gradient_flat_partition[index]
