"""Plays one pipeline rank's passes in simulated time, step by step of their outlines.

It makes the real run's choices with the real run's code: which weight gradients cover an exchange, and which
parameters share a bucket.
"""

from collections import defaultdict
from collections.abc import Iterable

from attnres_parallel.ops.wgrad_backlog import Cover, WgradBacklog
from attnres_parallel.params.buckets import fill_buckets
from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.program import Gather, Reduce
from attnres_train.model.passes import Finish, Start, Weight, Wgrad, Work
from attnres_train.planning.setup import Setup
from attnres_train.planning.speeds import Speeds


class _Bucket:
    """A simulated bucket of gradients and weights."""

    def __init__(self, stage: int, members: list[Weight], microbatches: int) -> None:
        self.stage = stage
        self.members = members
        self.awaited = microbatches * len(members)
        self.is_reduced = False
        self.arrival = 0.0


class RankPlayer:
    """One simulated rank. Each link carries one collective at a time, and all buckets share a link of their own."""

    def __init__(self, setup: Setup, speeds: Speeds, rank: int) -> None:
        self._setup = setup
        self._speeds = speeds
        self._overlaps = setup.layout.overlaps
        self._backlog: WgradBacklog[Work] = WgradBacklog()
        self._now = 0.0
        self._free = defaultdict[str, float](float)
        self._buckets = _buckets(setup, rank)
        self._bucket_of = {weight: bucket for bucket in self._buckets for weight in bucket.members}

    @property
    def reductions_end(self) -> float:
        return self._free["replicas"]

    def play(self, action: Compute | Gather | Reduce, start: float) -> float:
        """Returns when the rank can go on."""
        self._now = start
        if isinstance(action, Compute):
            self._compute(action)
            return self._now
        for bucket in (bucket for bucket in self._buckets if bucket.stage == action.stage):
            if isinstance(action, Gather):
                bucket.arrival = self._start("replicas", self._speeds.bucket(bucket.members, is_sum=False))
            else:
                self._reduce(bucket)
        return self._now

    def _compute(self, compute: Compute) -> None:
        pipeline = self._setup.pipeline
        backlog = self._backlog
        key = compute[1:]
        if compute.kind is Pass.WEIGHTS:
            self._run(backlog.finish(key))
            return
        is_forward = compute.kind is Pass.FORWARD
        outline = pipeline.outlines[compute.stage]
        defers = not is_forward and self._setup.layout.splits_backward
        backlog.begin(pipeline.covers.get(compute[:2], Cover()), key if defers else None)
        self._now += self._speeds.residual_path(compute.stage, is_forward)
        for step in outline.forward if is_forward else outline.backward:
            if isinstance(step, Work):
                if step.weight and is_forward:
                    self._now = max(self._now, self._bucket_of[step.weight].arrival)
                self._now += self._speeds.work(step)
            elif isinstance(step, Wgrad):
                self._run(backlog.add(step.work, step.work.flops) if step.can_wait else [step.work])
            elif isinstance(step, Start):
                self._start(step.link, self._speeds.exchange(step))
            elif isinstance(step, Finish):
                self._run(backlog.cover() if step.cover else ())
                self._now = max(self._now, self._free[step.link])

    def _run(self, weight_gradients: Iterable[Work]) -> None:
        for work in weight_gradients:
            assert work.weight
            self._now += self._speeds.weight_gradient(work)
            bucket = self._bucket_of[work.weight]
            bucket.awaited -= 1
            model = self._setup.config.model
            is_tied = work.weight.kind == "tables" and (model.tie_embeddings or model.mtp_layers)
            if self._overlaps and not bucket.awaited and not is_tied:
                self._reduce(bucket)

    def _reduce(self, bucket: _Bucket) -> None:
        if not bucket.is_reduced:
            bucket.is_reduced = True
            self._start("replicas", self._speeds.bucket(bucket.members, is_sum=True))

    def _start(self, link: str, seconds: float) -> float:
        end = self._free[link] = max(self._now, self._free[link]) + seconds
        if not self._overlaps:
            self._now = end
        return end


def _buckets(setup: Setup, rank: int) -> list[_Bucket]:
    """In the order of use."""
    pipeline = setup.pipeline
    buckets = []
    by_stage = {stage.index: pipeline.outlines[stage.index].weights for stage in pipeline.plan.stages_on(rank)}
    elements = sum(weight.elements for weights in by_stage.values() for weight in weights)
    for stage, weights in by_stage.items():
        kinds = dict.fromkeys(weight.kind for weight in weights)
        buffers = [[weight for weight in weights if weight.kind == kind] for kind in kinds]
        runs = [run for buffer in buffers for run in fill_buckets(buffer, lambda weight: weight.elements, elements)]
        buckets += [_Bucket(stage, run, pipeline.microbatches) for run in sorted(runs, key=lambda run: run[0].part)]
    return buckets
