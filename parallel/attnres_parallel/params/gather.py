"""Brings the owners' new weights to every replica, under the next step's first forward passes."""

from collections.abc import Sequence
from functools import partial

import torch.distributed as dist
from torch import nn

from attnres_parallel.params.buffer import Bucket, ParamAndGradBuffer
from attnres_parallel.params.sharding import ShardedParameter
from attnres_parallel.runtime.graphs import between_graphs
from attnres_parallel.runtime.waits import waiting_for


class ParamGatherer:
    """Overlaps the parameter all-gather: a program's `Gather` actions start the buckets, and `wait_for` ends them.

    Whatever else computes with the weights calls `complete` first. Checkpoints hold the master weights, and need not.
    """

    def __init__(self, buffers: Sequence[ParamAndGradBuffer], declared: Sequence[ShardedParameter]) -> None:
        self._buffers = buffers
        shared = [bucket for buffer in buffers for bucket in buffer.buckets if bucket.is_shared]
        self._bucket_of = {member.parameter: bucket for bucket in shared for member in bucket.members}
        # Parameters are declared in the order of their use.
        self._buckets = list(
            dict.fromkeys(filter(None, (self._bucket_of.get(sharded.parameter) for sharded in declared)))
        )
        self._stale: set[Bucket] = set()
        self._gathers: dict[Bucket, dist.Work] = {}
        # Unlike those two, this is the same in every step, as a CUDA graph's capture needs.
        self._awaited: set[Bucket] = set()

    def publish(self) -> None:
        """Makes the master weights those that the next gathers bring to every replica."""
        for buffer in self._buffers:
            buffer.round_master()
        self._stale = set(self._buckets)

    def complete(self) -> None:
        self._post(self._buckets)
        self._wait(self._buckets)

    def start(self, stage: int) -> None:
        if buckets := [bucket for bucket in self._buckets if bucket.stage == stage]:
            self._awaited.update(buckets)
            between_graphs(partial(self._post, buckets))

    def wait_for(self, module: nn.Module) -> None:
        if not self._awaited:
            return
        needed = dict.fromkeys(map(self._bucket_of.get, module.parameters()))
        if buckets := [bucket for bucket in needed if bucket in self._awaited]:
            self._awaited.difference_update(buckets)
            between_graphs(partial(self._wait, buckets))

    def _post(self, buckets: Sequence[Bucket]) -> None:
        self._gathers |= {bucket: bucket.gather() for bucket in buckets if bucket in self._stale}
        self._stale.difference_update(buckets)

    def _wait(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            if bucket in self._gathers:
                with waiting_for("weights"):
                    self._gathers.pop(bucket).wait()
