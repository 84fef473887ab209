"""Accumulates gradients in float32 and sums them over replicas while the backward passes still run."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attnres_parallel.params.buffer import Bucket, ParamAndGradBuffer
from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.params.reduction import Finish
from attnres_parallel.roles import Role
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.fusion import fusable
from attnres_parallel.runtime.graphs import between_graphs
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.waits import waiting_for

_NORM_ELEMENTS = 2**25  # at a time, since the uncompiled form copies them


@dataclass
class _Progress:
    """Of one bucket in this step."""

    awaited: float  # gradients still to arrive
    started: bool = False
    unadded: dict[Tensor, Tensor] = field(default_factory=dict)  # the gradients of small parameters


class GradientReducer:
    """Reduce-scatters gradients over the data-parallel replicas, bucket by bucket.

    With `overlaps`, a bucket starts when each of its parameters has had its gradients from every microbatch. A
    parameter gets one for each use, so the first step counts them, and starts a bucket only after its stage's passes.
    Replicas run the same graphs in the same order, so they start their buckets in the same order too.
    GEMMs add their gradients through `adding_to`, and all others come from autograd.
    """

    def __init__(self, buffers: Sequence[ParamAndGradBuffer], groups: Groups, overlaps: bool) -> None:
        self._buffers = buffers
        self._groups = groups
        self._overlaps = overlaps
        self._buckets = [bucket for buffer in buffers for bucket in buffer.buckets]
        self._progress: dict[Bucket, _Progress] = {}
        self._uses: dict[Tensor, int] = {}  # in one microbatch
        self._arrivals: Counter[Tensor] = Counter()
        self._reductions: list[Finish] = []
        self._bucket_of: dict[Tensor, Bucket] = {}
        self._totals: dict[Tensor, Tensor] = {}
        for bucket in self._buckets:
            for member in bucket.members:
                total = bucket.buffer.gradients[bucket.buffer.spans[member]]
                self._bucket_of[member.parameter] = bucket
                self._totals[member.parameter] = total.view(member.parameter.shape)

    @contextmanager
    def accumulating(self, microbatches: int) -> Iterator[None]:
        """The body clears each stage, and runs its passes. Every buffer's `owned_gradients` are then the job's sums."""
        self._arrivals.clear()
        for bucket in self._buckets:
            uses = sum(self._uses.get(member.parameter, math.inf) for member in bucket.members)
            self._progress[bucket] = _Progress(microbatches * uses)
        with ExitStack() as hooks:
            # Left in place, they would make a cycle through C++ that keeps a finished run's memory for ever.
            for parameter in self._totals:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._take_from_autograd))
            yield
        for bucket in self._buckets:
            self._start(bucket)
        between_graphs(self._finish)
        if not self._uses:
            self._uses = {weight: max(1, math.ceil(self._arrivals[weight] / microbatches)) for weight in self._totals}

    def clear(self, stage: int) -> None:
        if sums := [bucket.buffer.gradients[bucket.span] for bucket in self._buckets if bucket.stage == stage]:
            torch._foreach_zero_(sums)

    def start(self, stage: int) -> None:
        """After the stage's last pass: those of its buckets that have not started. Another stage may use tied ones."""
        for bucket in self._buckets:
            if bucket.stage == stage and not bucket.buffer.tied:
                self._start(bucket)

    @contextmanager
    def adding_to(self, parameter: Tensor) -> Iterator[Tensor]:
        """Gives the parameter's sum, to which the body adds one microbatch's whole gradient."""
        self._open_bucket(parameter)
        yield self._totals[parameter]
        self._count_arrival(parameter)

    def _take_from_autograd(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        parameter.grad = None
        if gradient is None:  # its GEMM adds it
            return
        bucket = self._open_bucket(parameter)
        if bucket.buffer.role in (Role.SMALL, Role.QUERY):
            unadded = self._progress[bucket].unadded
            if parameter in unadded:  # the next microbatch has begun
                self._add_small_gradients(unadded)
            unadded[parameter] = gradient
        else:
            self._totals[parameter].add_(gradient)
        self._count_arrival(parameter)

    def _add_small_gradients(self, unadded: dict[Tensor, Tensor]) -> None:
        """Adds them all in three launches. `_foreach_add_` takes one for each tensor unless the dtypes agree."""
        totals = [self._totals[parameter].view(-1) for parameter in unadded]
        gradients = torch.cat([gradient.flatten() for gradient in unadded.values()]).float()
        torch._foreach_add_(totals, gradients.split([len(total) for total in totals]))
        unadded.clear()

    def _open_bucket(self, parameter: Tensor) -> Bucket:
        bucket = self._bucket_of[parameter]
        if self._progress[bucket].started:
            name = next(member.parts[0].name for member in bucket.members if member.parameter is parameter)
            raise RuntimeError(f"a gradient of {name} arrived after its bucket was sent")
        return bucket

    def _count_arrival(self, parameter: Tensor) -> None:
        bucket = self._bucket_of[parameter]
        self._arrivals[parameter] += 1
        self._progress[bucket].awaited -= 1
        if self._overlaps and self._progress[bucket].awaited == 0:
            self._start(bucket)

    def _start(self, bucket: Bucket) -> None:
        progress = self._progress[bucket]
        if progress.unadded:
            self._add_small_gradients(progress.unadded)
        if bucket.is_shared and not progress.started:
            between_graphs(lambda: self._reductions.append(bucket.reduce()))
        progress.started = True

    def _finish(self) -> None:
        with waiting_for("gradient reduction"):
            while self._reductions:
                finish = self._reductions.pop(0)
                finish()
        for buffer in self._buffers:
            buffer.collect_gradients()
            if buffer.tied:
                all_reduce(buffer.owned_gradients, self._groups.embedding)


def squared_gradient_norm(optimizer_shards: Sequence[OptimizerShard], device: torch.device) -> Tensor:
    """Returns this rank's share. The sum over all ranks counts each of the model's gradients once."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for owned in optimizer_shards:
        if not owned.is_copy:
            for chunk in owned.owned_gradients.split(_NORM_ELEMENTS):
                total += _sum_of_squares(chunk.to(device))
    return total


@fusable()
def _sum_of_squares(values: Tensor) -> Tensor:
    return values.square().sum()  # on a CPU, `vector_norm` and `dot` lose digits over so many terms
