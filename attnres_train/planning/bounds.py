"""Quick lower bounds on a simulated step, with which a search passes over most layouts.

They play one sublayer of each kind, so their cost hardly grows with the model's depth.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attnres_train.model.outline import head_outline, sublayer_outline
from attnres_train.model.passes import Computation, Op, Passes, StartCollective, TracedWeight, WaitCollective, Wgrad
from attnres_train.planning.setup import Setup
from attnres_train.planning.speeds import Speeds
from attnres_train.planning.traffic import residual_traffic


class _Least(NamedTuple):
    """Seconds for one microbatch."""

    forward: float  # with its collectives
    backward: float  # likewise, but without the weight gradients
    arithmetic: float  # of both, and of the weight gradients


class Bounds:
    """Serves all layouts that differ from the given one only in their `pp` and schedule."""

    def __init__(self, setup: Setup) -> None:
        speeds = Speeds(setup)
        model, load = setup.config.model, setup.pipeline.load
        by_kind = {spec.name: _least(sublayer_outline(spec, load), speeds) for spec in model.specs}
        sublayers = [by_kind[model.kind(sublayer)] for sublayer in range(model.sublayers)]
        self._parts = [_Least(0, 0, 0), *sublayers, _least(head_outline(model, load), speeds)]
        tensors = sum(residual_traffic(setup.pipeline.scheme, range(model.sublayers), True, False))
        # What one microbatch takes of all its stages together.
        self.microbatch_seconds = _busy(self._parts) + tensors * setup.tensor_bytes / setup.cluster.memory_speed

    def step_seconds(self, setup: Setup) -> float:
        """A stage's first pass waits for its input, and ends after the rank's weights up to that stage have arrived.

        Their reductions begin after its last backward pass does. Between lies all work of the rank's stages from it on.
        """
        pipeline = setup.pipeline
        speeds = Speeds(setup)
        stages = []
        for index, parts in enumerate(pipeline.parts):
            ahead, behind = (speeds.residual_path(index, is_forward) for is_forward in (True, False))
            stages.append(_total([*self._parts[parts], _Least(ahead, behind, ahead + behind)]))
        bounds = []
        for rank in range(pipeline.plan.ranks):
            local_stages = [stage.index for stage in pipeline.plan.stages_on(rank)]
            elements = 0.0
            for place, index in enumerate(local_stages):
                added = setup.stage_costs[index].routed / setup.config.parallel.ep
                elements += added
                experts = [TracedWeight(0, "experts", "routed", elements, (0, 0))]
                gather, reduction = (speeds.gather(experts), speeds.reduction(experts).link) if added else (0, 0)
                # More than any pass of it takes, with weight gradients under its collectives.
                longest = sum(stages[index])
                earlier = _total(stages[:index])
                before = max(earlier.forward, gather - longest)
                after = max(0, reduction - longest)
                if setup.layout.schedule != "zbv":  # which may leave any weight pass until its last gradient has left
                    after = max(after, earlier.backward - stages[index].arithmetic)
                busy = _busy(stages[later] for later in local_stages[place:])
                bounds.append(before + pipeline.microbatches * busy + after)
        return max(bounds) + speeds.update(0)


def _total(parts: Iterable[_Least]) -> _Least:
    return _Least(*map(sum, zip(_Least(0, 0, 0), *parts, strict=True)))


def _busy(parts: Iterable[_Least]) -> float:
    total = _total(parts)
    return max(total.arithmetic, total.forward + total.backward)


def _least(passes: Passes, speeds: Speeds) -> _Least:
    (forward, first), (backward, second) = (_play_without_cover(steps, speeds) for steps in passes)
    return _Least(forward, backward, first + second)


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
