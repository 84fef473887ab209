"""DeepSpeed's flat partitions, seen as parts of logical tensors.

Stages 1 and 2 lay a group's parameters end to end and cut that evenly. Stage 3 cuts each parameter evenly.
Either way a cut can fall anywhere, so a rank may hold three boxes of a matrix: whole rows, and a part at each end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.holding import Holding, Piece
from attnres_parallel.matrices import MatrixBatch, Part, cut_batches
from attnres_parallel.sharding import Declared, Logical


class Partition(Holding):
    def __init__(
        self,
        members: Sequence[Declared],
        master: Tensor,
        find_gradients: Callable[[], Tensor],
        cuts_each: bool,
        group: ProcessGroup,
    ) -> None:
        self.role, self.is_copy, self.master, self._group = members[0].role, False, master.detach(), group
        self.owned, self._find_gradients = slice(0, len(master)), find_gradients
        self.forget_gradients()

        self._parts: list[tuple[Logical, list[Part]]] = []
        offset = 0
        for run in [[member] for member in members] if cuts_each else [members]:
            logicals = [logical for member in run for logical in member.parts]
            sizes = [math.prod(logical.shape) for logical in logicals]
            share = -(-sum(sizes) // group.size()) if cuts_each else len(master)
            self._parts += zip(logicals, _cut(sizes, share, offset), strict=True)
            offset += share
        if offset != len(master):
            raise RuntimeError(f"DeepSpeed made a partition of {len(master)} elements, where {offset} were expected")
        self.pieces = [piece for logical, parts in self._parts for piece in _boxes(logical, parts, group.rank())]

    @property
    def owned_gradients(self) -> Tensor:
        return self._gradients

    def collect_gradients(self) -> None:
        """Once DeepSpeed has reduced a step's last microbatch."""
        self._gradients = self._find_gradients()

    def forget_gradients(self) -> None:
        """Some stages make a new buffer for each step, and the old one must be free by then."""
        self._gradients = self.master.new_empty(0)

    def matrix_batches(self, elements: int) -> list[MatrixBatch]:
        alike = defaultdict(list)
        for logical, parts in self._parts:
            alike[logical.shape].append(parts)
        return [batch for shape, each in alike.items() for batch in cut_batches(shape, each, elements, self._group)]


def find_partitions(optimizer: Any, declared: Sequence[Declared], group: ProcessGroup) -> list[Partition]:
    """`optimizer` is the one that DeepSpeed made. It has three kinds, which name the same things differently."""
    is_stage_3 = hasattr(optimizer, "fp32_partitioned_groups_flat")
    if is_stage_3:
        members, masters, find = optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat, _stage_3_gradients
    elif hasattr(optimizer, "single_partition_of_fp32_groups"):
        members, masters, find = optimizer.bit16_groups, optimizer.single_partition_of_fp32_groups, _stage_2_gradients
    else:  # stage 1 in bf16, without offload
        members, masters, find = optimizer.bf16_groups, optimizer.fp32_groups_flat_partition, _bf16_gradients
    by_parameter = {each.parameter: each for each in declared}
    return [
        Partition([by_parameter[member] for member in own], master, partial(find, optimizer, i), is_stage_3, group)
        for i, (own, master) in enumerate(zip(members, masters, strict=True))
    ]


def _stage_3_gradients(optimizer: Any, index: int) -> Tensor:
    if optimizer.offload_optimizer:
        means: Tensor = optimizer.fp32_partitioned_groups_flat[index].grad
    else:
        means = optimizer.grad_partitions_flat_buffer.split(optimizer.fp16_partitioned_groups_flat_numel)[index]
    # This stage cannot sum. Scaling the loss instead would round bf16 gradients differently at each world size.
    return means.mul_(optimizer.partition_count)


def _stage_2_gradients(optimizer: Any, index: int) -> Tensor:
    """And stage 1's."""
    if optimizer.cpu_offload:
        sums: Tensor = optimizer.single_partition_of_fp32_groups[index].grad
    elif hasattr(parts := optimizer.averaged_gradients[index], "flat_partition"):
        sums = parts.flat_partition
    else:
        sums = torch.cat([part.flatten() for part in parts])
    return sums


def _bf16_gradients(optimizer: Any, index: int) -> Tensor:
    sums: Tensor = optimizer.fp32_groups_gradient_flat_partition[index]
    return sums


def _cut(sizes: list[int], share: int, offset: int) -> Iterator[list[Part]]:
    """The parts of tensors that lie end to end, if each rank in turn keeps `share` elements, at its `offset`."""
    at = 0
    for size in sizes:
        parts, stop = [], at + size
        while at < stop:
            rank, within = divmod(at, share)
            parts.append(Part(rank, offset + within, min(stop - at, share - within)))
            at += parts[-1].size
        yield parts


def _boxes(logical: Logical, parts: list[Part], rank: int) -> Iterator[Piece]:
    own = next((part for part in parts if part.rank == rank), None)
    if own is None:
        return
    first = sum(part.size for part in parts if part.rank < rank)
    if len(logical.shape) == 1:
        yield Piece(logical, own.offset, (first,), (own.size,))
        return
    at, stop, (_, width) = first, first + own.size, logical.shape
    while at < stop:
        row, column = divmod(at, width)
        rows = 0 if column else (stop - at) // width
        shape = (rows, width) if rows else (1, min(width - column, stop - at))
        yield Piece(logical, own.offset + at - first, (row, column), shape)
        at += math.prod(shape)
