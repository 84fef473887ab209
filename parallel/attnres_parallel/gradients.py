"""Accumulates gradients in float32 and sums them over replicas while the backward passes still run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from attnres_parallel.arena import Arena
from attnres_parallel.fusion import fusable
from attnres_parallel.graphs import between_graphs
from attnres_parallel.groups import Groups, all_reduce
from attnres_parallel.holding import Holding
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Declared, Shard

BUCKET_ELEMENTS = 2**25


@dataclass
class _Bucket:
    """Neighbouring parameters of one stage, whose gradients are reduced together."""

    arena: Arena
    members: list[Declared]
    awaited: int = 0  # gradients still to arrive in this step
    started: bool = False
    unadded: dict[Tensor, Tensor] = field(default_factory=dict)  # the gradients of small parameters


class GradientReducer:
    """A bucket starts when each of its parameters has had a gradient from every microbatch.

    Replicas run the same graphs in the same order, so they start their buckets in the same order too.
    Matrix products add their gradients through `adding_to`, and all others come from autograd.
    """

    def __init__(self, arenas: Sequence[Arena], groups: Groups) -> None:
        self._arenas, self._groups = arenas, groups
        self._buckets = [_Bucket(arena, members) for arena in arenas for members in _fill_buckets(arena)]
        self._reductions: list[dist.Work] = []
        self._bucket_of: dict[Tensor, _Bucket] = {}
        self._totals: dict[Tensor, Tensor] = {}
        for bucket in self._buckets:
            for member in bucket.members:
                total = bucket.arena.gradients[bucket.arena.spans[member]]
                self._bucket_of[member.parameter] = bucket
                self._totals[member.parameter] = total.view(member.parameter.shape)

    @contextmanager
    def accumulating(self, microbatches: int) -> Iterator[None]:
        """After the body's backward passes, every arena's `owned_gradients` are the job's sums."""
        for arena in self._arenas:
            arena.gradients.zero_()
        for bucket in self._buckets:
            bucket.awaited, bucket.started = microbatches * len(bucket.members), False
        with ExitStack() as hooks:
            # Left in place, they would make a cycle through C++ that keeps a finished run's memory for ever.
            for parameter in self._totals:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._take_from_autograd))
            yield
        for bucket in self._buckets:
            if not bucket.started:
                self._start(bucket)
        between_graphs(self._finish)

    @contextmanager
    def adding_to(self, parameter: Tensor) -> Iterator[Tensor]:
        """Gives the parameter's sum, to which the body adds one microbatch's whole gradient."""
        bucket = self._open_bucket(parameter)
        yield self._totals[parameter]
        self._count_arrival(bucket)

    def norm(self) -> float:
        return gradient_norm(self._arenas, self._groups)

    def publish(self) -> None:
        """Makes the master weights those that every replica computes with."""
        for broadcast in [broadcast for arena in self._arenas for broadcast in arena.publish()]:
            broadcast.wait()

    def parameter_shards(self) -> list[Shard]:
        return [shard for arena in self._arenas for shard in arena.parameter_shards()]

    def _take_from_autograd(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:  # its product adds it
            return
        bucket = self._open_bucket(parameter)
        if bucket.arena.role in (Role.SMALL, Role.QUERY):
            if parameter in bucket.unadded:  # the next microbatch has begun
                self._add_small_gradients(bucket)
            bucket.unadded[parameter] = gradient
        else:
            self._totals[parameter].add_(gradient)
        self._count_arrival(bucket)

    def _add_small_gradients(self, bucket: _Bucket) -> None:
        """In three launches for them all. `_foreach_add_` takes one for each tensor unless the dtypes agree."""
        totals = [self._totals[parameter].view(-1) for parameter in bucket.unadded]
        gradients = torch.cat([gradient.flatten() for gradient in bucket.unadded.values()]).float()
        torch._foreach_add_(totals, gradients.split([len(total) for total in totals]))
        bucket.unadded.clear()

    def _open_bucket(self, parameter: Tensor) -> _Bucket:
        bucket = self._bucket_of[parameter]
        if bucket.started:
            name = next(member.parts[0].name for member in bucket.members if member.parameter is parameter)
            raise RuntimeError(f"a gradient of {name} arrived after its bucket was sent")
        return bucket

    def _count_arrival(self, bucket: _Bucket) -> None:
        bucket.awaited -= 1
        # Tied embeddings can get two gradients a microbatch, so they wait for the end.
        if bucket.awaited == 0 and not bucket.arena.tied:
            self._start(bucket)

    def _start(self, bucket: _Bucket) -> None:
        bucket.started = True
        if bucket.unadded:
            self._add_small_gradients(bucket)
        if bucket.arena.replicas.size() > 1:
            between_graphs(partial(self._reduce, bucket))

    def _reduce(self, bucket: _Bucket) -> None:
        spans = bucket.arena.spans
        self._reductions += bucket.arena.reduce(slice(spans[bucket.members[0]].start, spans[bucket.members[-1]].stop))

    def _finish(self) -> None:
        with record_function("wait for gradient reduction"):
            while self._reductions:
                self._reductions.pop().wait()
        for arena in self._arenas:
            if arena.tied and arena.pieces:
                all_reduce(arena.owned_gradients, self._groups.ends)


def gradient_norm(holdings: Sequence[Holding], groups: Groups) -> float:
    """The L2 norm of the whole model's gradient: the same number on every rank."""
    total = torch.zeros((), dtype=torch.float64, device=groups.device)
    for holding in holdings:
        if not holding.is_copy:
            for chunk in holding.owned_gradients.split(BUCKET_ELEMENTS):
                total += _sum_of_squares(chunk.to(groups.device))
    return all_reduce(total, groups.world).sqrt().item()


@fusable()
def _sum_of_squares(values: Tensor) -> Tensor:
    return values.square().sum()  # on a CPU, `vector_norm` and `dot` lose digits over so many terms


def _fill_buckets(arena: Arena) -> Iterator[list[Declared]]:
    # Stages finish at different times, so a bucket stays within one.
    for _, members in groupby(arena.members, key=lambda member: member.stage):
        bucket: list[Declared] = []
        for member in members:
            if bucket and member.parameter.numel() + sum(m.parameter.numel() for m in bucket) > BUCKET_ELEMENTS:
                yield bucket
                bucket = []
            bucket.append(member)
        yield bucket
