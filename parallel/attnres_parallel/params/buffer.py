"""Flat memory for parameters that are treated alike, with one owner for every element.

It is a row of buckets, each cut into an equal shard for each replica. A reduce-scatter sums a bucket's gradients onto
their owners, which alone hold master weights and optimizer state, and an all-gather returns the new weights. Both work
in place. A layer's experts mostly fall into the shards whole; `matrices.py` joins any matrix that does not.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.params.buckets import fill_buckets
from attnres_parallel.params.matrices import Matrix, WholeMatrices
from attnres_parallel.params.optimizer_shard import OptimizerShard, boxes, cut
from attnres_parallel.params.reduction import Finish, reduce_in_float32, reduce_in_two_bytes
from attnres_parallel.params.sharding import ParameterStore, Shard, ShardedParameter

ALIGNMENT = 128  # elements; matrix kernels are slower on, or refuse, unaligned weights


@dataclass(frozen=True, eq=False)
class Bucket:
    """Neighbouring parameters of one stage."""

    buffer: "ParamAndGradBuffer"  # weakly, or a finished run's memory would wait for the cycle collector
    members: list[ShardedParameter]
    span: slice  # of the buffer's weights and gradients
    shard: slice  # this rank's shard of that
    owned: slice  # where that shard lies among the master weights

    @property
    def stage(self) -> int:
        return self.members[0].stage

    @property
    def is_shared(self) -> bool:
        return self.buffer.replicas.size() > 1

    def reduce(self) -> Finish:
        """Starts to sum the gradients into each replica's shard."""
        buffer = self.buffer
        gradients, shard = buffer.gradients[self.span], buffer.gradients[self.shard]
        if buffer.by_node:
            return reduce_in_two_bytes(gradients, shard, buffer.by_node)
        return reduce_in_float32(gradients, shard, buffer.replicas)

    def gather(self) -> dist.Work:
        """Starts to bring in the other replicas' shards of the weights."""
        weights = self.buffer.weights
        return dist.all_gather_into_tensor(
            weights[self.span], weights[self.shard], group=self.buffer.replicas, async_op=True
        )


class ParamAndGradBuffer(OptimizerShard):
    """The flat weights and float32 gradients of some parameters, with this rank's ZeRO-1 shard of them."""

    def __init__(self, members: Sequence[ShardedParameter], store: ParameterStore) -> None:
        self.members = members
        self._store = store
        self.role = members[0].role
        self.lr_scale = members[0].lr_scale
        self.replicas = members[0].replicas
        self.by_node = store.groups.by_node.get(self.replicas) if store.dtype == torch.bfloat16 else None
        self.tied = members[0].tied
        # The last stage's copy of tied embeddings is trained alike, but counted and saved only once.
        self.is_copy = self.tied and store.groups.embedding.rank() > 0
        self.spans: dict[ShardedParameter, slice] = {}
        self.buckets: list[Bucket] = []
        self.pieces = []
        self._matrices: list[Matrix] = []
        rank_elements = sum(map(_elements, store.declared))
        for _, of_stage in groupby(members, key=lambda member: member.stage):  # stages finish at different times
            for neighbours in fill_buckets(of_stage, _elements, rank_elements):
                self._add_bucket(neighbours)

        size = self.buckets[-1].span.stop
        device = store.groups.device
        self.weights = torch.zeros(size, dtype=store.dtype, device=device)
        self.gradients = torch.zeros(size, dtype=torch.float32, device=device)
        for member, span in self.spans.items():
            member.parameter.data = self.weights[span].view(member.parameter.shape)
        # Without replicas, float32 weights are their own master copy.
        is_alone = self.replicas.size() == 1
        self.master = self.weights.float() if is_alone else self.gradients[: self.buckets[-1].owned.stop].clone()

    @property
    def owned_gradients(self) -> Tensor:
        """They are there after `collect_gradients`."""
        return self.gradients[: len(self.master)]

    def collect_gradients(self) -> None:
        """Moves the reduced shards to the front, over what is undefined by now. That spares a buffer for them."""
        for bucket in self.buckets:
            if bucket.shard != bucket.owned:
                shard = self.gradients[bucket.shard]
                self.gradients[bucket.owned] = shard.clone() if bucket.shard.start < bucket.owned.stop else shard

    def round_master(self) -> None:
        """Writes this rank's shards of the weights. The buckets' gathers must follow."""
        if self.replicas.size() == 1:
            self.weights.copy_(self.master)
            return
        shards = [self.weights[bucket.shard] for bucket in self.buckets]
        torch._foreach_copy_(shards, [self.master[bucket.owned] for bucket in self.buckets])

    def whole_matrices(self, elements: int) -> WholeMatrices:
        return WholeMatrices(self._matrices, elements, self.replicas, self._store.groups.tp)

    def parameter_shards(self) -> list[Shard]:
        """The weights that this rank computes with, owned or not."""
        return [shard for member in self.members for shard in self._store.shards(member, member.parameter)]

    def _add_bucket(self, members: list[ShardedParameter]) -> None:
        store = self._store
        replicas = self.replicas.size()
        rank = self.replicas.rank()
        start, owned = (self.buckets[-1].span.stop, self.buckets[-1].owned.stop) if self.buckets else (0, 0)
        share = _aligned(math.ceil(sum(_aligned(_elements(member)) for member in members) / replicas))
        at = 0
        for member in members:
            self.spans[member] = slice(start + at, start + at + _elements(member))
            for logical in member.parts:
                shape = store.local_shape(logical)
                parts = cut(at, math.prod(shape), share, owned)
                self._matrices.append(Matrix(logical, shape, parts))
                self.pieces += boxes(logical, store.local_start(logical), shape, parts, rank)
                at += math.prod(shape)
            at = _aligned(at)
        span = slice(start, start + replicas * share)
        shard = slice(start + rank * share, start + (rank + 1) * share)
        self.buckets.append(Bucket(weakref.proxy(self), members, span, shard, slice(owned, owned + share)))


def make_buffers(store: ParameterStore) -> list[ParamAndGradBuffer]:
    alike = defaultdict(list)
    for declared in store.declared:
        alike[declared.role, declared.tied, declared.replicas, declared.lr_scale].append(declared)
    return [ParamAndGradBuffer(members, store) for members in alike.values()]


def _elements(member: ShardedParameter) -> int:
    return member.parameter.numel()


def _aligned(elements: int) -> int:
    return elements + -elements % ALIGNMENT
