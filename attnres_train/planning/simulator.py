"""Plays one pipeline rank's passes in simulated time, step by step of their outlines.

It makes the real run's choices with the real run's code: which weight gradients overlap a collective, and which
parameters share a bucket.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from attnres_parallel.ops.wgrad_backlog import OverlapBudget, WgradBacklog
from attnres_parallel.params.buckets import fill_buckets
from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.program import Action, Gather, Reduce
from attnres_train.model.passes import Computation, StartCollective, TracedWeight, WaitCollective, Wgrad
from attnres_train.planning.setup import Setup
from attnres_train.planning.speeds import Speeds

_Job = tuple[Computation, int]  # a weight gradient, and its microbatch


class _Bucket:
    """A simulated bucket of gradients and weights."""

    def __init__(self, stage: int, members: list[TracedWeight], uses: int) -> None:
        self.stage = stage
        self.members = members
        self.uses = uses
        self.awaited = uses  # of the last microbatch's weight gradients
        self.is_reduced = False
        self.arrival = 0.0


class RankSimulator:
    """One simulated rank. Each link carries one collective at a time, and all buckets share a link of their own."""

    def __init__(self, setup: Setup, speeds: Speeds, rank: int, program: Sequence[Action]) -> None:
        self._weight_passes = {
            action[1:] for action in program if isinstance(action, Compute) and action.kind is Pass.WEIGHTS
        }
        self._setup = setup
        self._speeds = speeds
        self._overlaps = setup.layout.overlaps
        self._last = setup.pipeline.microbatches - 1
        self._deferring: list[tuple[int, int]] = []  # the backward passes whose weight passes are still to come
        self._waiting = 0  # the number of their weight gradients that have not run
        self._outcomes: dict[object, tuple[float, int]] = {}  # a pass's seconds, and that number after it
        self._last_arrival = 0.0
        self._now = 0.0
        self._free = defaultdict[str, float](float)
        self._bucket_of = _buckets(setup, rank)
        self._buckets = list(dict.fromkeys(self._bucket_of.values()))
        self._reductions: list[tuple[float, float]] = []  # when each ends, and the time to add up its parts

    def finish(self) -> float:
        """Returns when the rank has its sums."""
        for bucket in self._buckets:
            self._reduce(bucket)
        for end, adding in self._reductions:
            self._now = max(self._now, end) + adding
        return self._now

    def play(self, action: Compute | Gather | Reduce, start: float) -> float:
        """Returns when the rank can go on."""
        self._now = start
        if isinstance(action, Compute):
            self._compute(action)
            return self._now
        buckets = [bucket for bucket in self._buckets if bucket.stage == action.stage]
        if isinstance(action, Gather):
            for bucket in buckets:
                bucket.arrival = self._last_arrival = self._start("replicas", self._speeds.gather(bucket.members))
            self._now += sum(self._speeds.clearing(bucket.members) for bucket in buckets)
        else:
            for bucket in buckets:
                if bucket.uses == len(bucket.members):  # or another stage may use it
                    self._reduce(bucket)
        return self._now

    def _compute(self, compute: Compute) -> None:
        """Most passes repeat an earlier one. Only the first meet arriving weights, and only the last end a bucket."""
        key = compute[1:]
        defers = compute.kind is Pass.BACKWARD and key in self._weight_passes
        place = self._deferring.index(key) if compute.kind is Pass.WEIGHTS else None
        situation = compute.kind, compute.stage, defers, place, self._waiting, *(stage for stage, _ in self._deferring)
        is_early = self._now < self._last_arrival
        is_late = any(microbatch == self._last for _, microbatch in (key, *self._deferring))
        if situation in self._outcomes and not (is_early or is_late):
            seconds, self._waiting = self._outcomes[situation]
            self._now += seconds
        else:
            start = self._now
            self._waiting = self._play_pass(compute, defers)
            if not (is_early or is_late):
                self._outcomes[situation] = self._now - start, self._waiting
        if defers:
            self._deferring.append(key)
        elif place is not None:
            del self._deferring[place]

    def _play_pass(self, compute: Compute, defers: bool) -> int:
        """Returns the number of weight gradients that wait after it."""
        backlog = self._backlog()
        key = compute[1:]
        if compute.kind is Pass.WEIGHTS:
            self._run(backlog.finish(key))
            return len(backlog)
        is_forward = compute.kind is Pass.FORWARD
        pipeline = self._setup.pipeline
        outline = pipeline.outlines[compute.stage]
        backlog.begin(pipeline.overlap_budgets.get(compute[:2], OverlapBudget()), key if defers else None)
        self._now += self._speeds.residual_path(compute.stage, is_forward)
        for step in outline.forward if is_forward else outline.backward:
            if isinstance(step, Computation):
                if step.weight and is_forward:
                    self._now = max(self._now, self._bucket_of[step.weight].arrival)
                self._now += self._speeds.work(step)
            elif isinstance(step, Wgrad):
                job = step.work, compute.microbatch
                self._run(backlog.add(job, step.work.flops) if step.can_wait else [job])
            elif isinstance(step, StartCollective):
                self._start(step.link, self._speeds.collective(step))
            elif isinstance(step, WaitCollective):
                self._run(backlog.overlap() if step.overlapped else ())
                self._now = max(self._now, self._free[step.link])
        return len(backlog)

    def _backlog(self) -> WgradBacklog[_Job]:
        """Jobs run oldest first, so those that wait are the last ones that the deferring passes made."""
        outlines = self._setup.pipeline.outlines
        jobs = [
            (key, step.work)
            for key in self._deferring
            for step in outlines[key[0]].backward
            if isinstance(step, Wgrad) and step.can_wait
        ]
        backlog: WgradBacklog[_Job] = WgradBacklog()
        for key, work in jobs[len(jobs) - self._waiting :]:
            backlog.begin(OverlapBudget(), key)
            self._run(backlog.add((work, key[1]), work.flops))
        return backlog

    def _run(self, weight_gradients: Iterable[_Job]) -> None:
        for work, microbatch in weight_gradients:
            assert work.weight
            self._now += self._speeds.weight_gradient(work)
            if microbatch == self._last:
                bucket = self._bucket_of[work.weight]
                bucket.awaited -= 1
                if self._overlaps and not bucket.awaited:
                    self._reduce(bucket)

    def _reduce(self, bucket: _Bucket) -> None:
        if bucket.is_reduced:
            return
        bucket.is_reduced = True
        seconds = self._speeds.reduction(bucket.members)
        self._now += seconds.copying
        summed_in_node = self._start("replicas within the node", seconds.within_node)
        self._reductions.append((self._start("replicas", seconds.link, after=summed_in_node), seconds.adding))

    def _start(self, link: str, seconds: float, after: float = 0) -> float:
        end = self._free[link] = max(self._now, self._free[link], after) + seconds
        if not self._overlaps:
            self._now = end
        return end


def _buckets(setup: Setup, rank: int) -> dict[TracedWeight, _Bucket]:
    """Returns the buckets in the order of use."""
    pipeline = setup.pipeline
    by_stage = {stage.index: pipeline.outlines[stage.index].weights for stage in pipeline.plan.stages_on(rank)}
    tables = [weight for weights in by_stage.values() for weight in weights if weight.kind == "tables"]
    is_tied = setup.config.model.tie_embeddings
    # All uses of the embedding on one rank are one parameter.
    embeddings = [weight for weight in tables if is_tied or weight.part == 0 or weight.name != "table"]
    repeats = embeddings[1:]
    elements = sum(weight.elements for weights in by_stage.values() for weight in weights if weight not in repeats)
    bucket_of: dict[TracedWeight, _Bucket] = {}
    for stage, weights in by_stage.items():
        kinds = dict.fromkeys(weight.kind for weight in weights)
        buffers = [[weight for weight in weights if weight.kind == kind and weight not in repeats] for kind in kinds]
        runs = [run for buffer in buffers for run in fill_buckets(buffer, lambda weight: weight.elements, elements)]
        for run in sorted(runs, key=lambda run: run[0].part):
            users = run + (repeats if repeats and embeddings[0] in run else [])
            bucket_of |= dict.fromkeys(users, _Bucket(stage, run, len(users)))
    return bucket_of
