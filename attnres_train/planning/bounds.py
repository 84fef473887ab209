"""Quick lower bounds on a simulated step, with which a search passes over most layouts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from attnres_train.model.passes import Computation, Op, Passes, StartCollective, TracedWeight, WaitCollective, Wgrad
from attnres_train.planning.setup import Setup
from attnres_train.planning.speeds import Speeds
from attnres_train.planning.traffic import residual_traffic


class _Least(NamedTuple):
    """Seconds for one microbatch."""

    forward: float  # with its collectives
    backward: float  # likewise, but without the weight gradients
    arithmetic: float  # of both, and of the weight gradients


def least_seconds_in_any_pipeline(setup: Setup) -> float:
    """Returns a bound for all layouts that differ from this one only in their `pp` and schedule."""
    speeds = Speeds(setup)
    pipeline = setup.pipeline
    tensors = sum(residual_traffic(pipeline.scheme, range(setup.config.model.sublayers), True, False))
    seconds = _busy([_least(outline, speeds) for outline in pipeline.outlines])
    seconds += tensors * setup.tensor_bytes / setup.cluster.memory_speed
    return seconds * pipeline.microbatches / pipeline.plan.ranks


def least_step_seconds(setup: Setup) -> float:
    """A stage's first pass waits for its input, and ends after the weights of the rank's stages up to it have arrived.

    Their reductions begin after its last backward pass does. Between lies all work of the rank's stages from it on.
    """
    pipeline = setup.pipeline
    speeds = Speeds(setup)
    bounds = []
    stages = [
        _least(outline, speeds, *(speeds.residual_path(index, is_forward) for is_forward in (True, False)))
        for index, outline in enumerate(pipeline.outlines)
    ]
    for rank in range(pipeline.plan.ranks):
        local_stages = [stage.index for stage in pipeline.plan.stages_on(rank)]
        experts: list[TracedWeight] = []
        for place, index in enumerate(local_stages):
            added = [weight for weight in pipeline.outlines[index].weights if weight.kind == "routed"]
            experts += added
            gather, reduction = (speeds.gather(experts), speeds.reduction(experts).link) if added else (0, 0)
            longest = sum(stages[index])  # more than any pass of it takes, with weight gradients under its collectives
            before = max(sum(stage.forward for stage in stages[:index]), gather - longest)
            after = max(0, reduction - longest)
            if setup.layout.schedule != "zbv":  # which may leave any weight pass until its last gradient has travelled
                after = max(after, sum(stage.backward for stage in stages[:index]) - stages[index].arithmetic)
            bounds.append(
                before + pipeline.microbatches * _busy([stages[later] for later in local_stages[place:]]) + after
            )
    return max(bounds) + speeds.update(0)


def _busy(stages: Sequence[_Least]) -> float:
    return max(sum(stage.arithmetic for stage in stages), sum(stage.forward + stage.backward for stage in stages))


def _least(passes: Passes, speeds: Speeds, *residual_path: float) -> _Least:
    (forward, first), (backward, second) = (_play_without_cover(steps, speeds) for steps in passes)
    ahead, behind = residual_path or (0, 0)
    return _Least(forward + ahead, backward + behind, first + second + ahead + behind)


def _play_without_cover(steps: Sequence[Op], speeds: Speeds) -> tuple[float, float]:
    """Returns the pass's length if weight gradients were free, and all of its arithmetic."""
    now = 0.0
    arithmetic = 0.0
    free = defaultdict[str, float](float)
    for step in steps:
        if isinstance(step, Computation):
            seconds = speeds.work(step)
            now = now + seconds
            arithmetic = arithmetic + seconds
        elif isinstance(step, Wgrad):
            arithmetic += speeds.weight_gradient(step.work)
        elif isinstance(step, StartCollective):
            free[step.link] = max(now, free[step.link]) + speeds.collective(step)
        elif isinstance(step, WaitCollective):
            now = max(now, free[step.link])
    return now, arithmetic
