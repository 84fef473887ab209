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


class _Bucket:
    """A simulated bucket of gradients and weights."""

    def __init__(self, stage: int, members: list[TracedWeight], microbatches: int, uses: int) -> None:
        self.stage = stage
        self.members = members
        self.uses = uses
        self.awaited = microbatches * uses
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
        self._backlog: WgradBacklog[Computation] = WgradBacklog()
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
                bucket.arrival = self._start("replicas", self._speeds.gather(bucket.members))
            self._now += sum(self._speeds.clearing(bucket.members) for bucket in buckets)
        else:
            for bucket in buckets:
                if bucket.uses == len(bucket.members):  # or another stage may use it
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
        defers = not is_forward and key in self._weight_passes
        backlog.begin(pipeline.overlap_budgets.get(compute[:2], OverlapBudget()), key if defers else None)
        self._now += self._speeds.residual_path(compute.stage, is_forward)
        for step in outline.forward if is_forward else outline.backward:
            if isinstance(step, Computation):
                if step.weight and is_forward:
                    self._now = max(self._now, self._bucket_of[step.weight].arrival)
                self._now += self._speeds.work(step)
            elif isinstance(step, Wgrad):
                self._run(backlog.add(step.work, step.work.flops) if step.can_wait else [step.work])
            elif isinstance(step, StartCollective):
                self._start(step.link, self._speeds.collective(step))
            elif isinstance(step, WaitCollective):
                self._run(backlog.overlap() if step.overlapped else ())
                self._now = max(self._now, self._free[step.link])

    def _run(self, weight_gradients: Iterable[Computation]) -> None:
        for work in weight_gradients:
            assert work.weight
            self._now += self._speeds.weight_gradient(work)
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
            bucket_of |= dict.fromkeys(users, _Bucket(stage, run, pipeline.microbatches, len(users)))
    return bucket_of
