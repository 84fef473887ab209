"""Compares a layout's step with one process's, tensor by tensor, by relative L2 error in float32."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.groups import Groups, make_groups
from attnres_parallel.runtime.layout import Layout
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine, StepResult
from attnres_train.verify.one_process import (
    EARLIER_UPDATES,
    LR,
    ONE_PROCESS,
    Expected,
    Tensors,
    gradient_shards,
    record,
)

GRADIENT_TOLERANCE = 5e-5
OPTIMIZER_TOLERANCE = 1e-5
UPDATE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """The errors of one kind of tensor, by name."""

    subject: str
    tolerance: float
    errors: dict[str, float]

    @property
    def failures(self) -> list[str]:
        """The tensors that differ, in the order of their names, with layers by number."""
        failed = [name for name, error in self.errors.items() if not error <= self.tolerance]
        return sorted(failed, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(8), name))

    def __str__(self) -> str:
        name = self.failures[0] if self.failures else max(self.errors, key=self.errors.__getitem__)
        verdict = f"{len(self.failures)} differ, first" if self.failures else "ok, worst"
        scope = f"{len(self.errors)}, within {self.tolerance:g}"
        return f"{self.subject} ({scope}): {verdict} {name} at {self.errors[name]:.1e}"


def compare_with_one_process(config: Config, layout: Layout, groups: Groups) -> list[Comparison]:
    """All ranks call this, and get the same list. `config` must be small, and in float32."""
    control = groups.control
    alone = make_groups(ONE_PROCESS, groups.device)
    expected = control.from_rank(0, record(config, alone) if control.rank == 0 else None)
    assert expected is not None

    engine = Engine(config, layout, groups)
    engine.initialise()
    initial = Comparison("initial weights", 0.0, _errors(_live_shards(engine), expected.initial, control))

    _restore(engine, expected)
    result = engine.compute_gradients(engine.own_rows(expected.batch))
    gradients = Comparison(
        "gradients", GRADIENT_TOLERANCE, _errors(gradient_shards(engine), expected.gradients, control)
    )
    found, wanted = _totals(result), _totals(expected.result)
    totals = {name: abs(found[name] / total - 1) for name, total in wanted.items() if total}
    engine.update(LR, result.grad_norm, EARLIER_UPDATES)
    updates = Comparison("updates", UPDATE_TOLERANCE, _update_errors(engine, expected))

    _restore(engine, expected)
    _fill(gradient_shards(engine), expected.gradients)
    engine.update(LR, expected.result.grad_norm, EARLIER_UPDATES)
    # A router's bias follows from the layout's own scores, and not from gradients. `updates` has judged it.
    of_weights = {name: error for name, error in _update_errors(engine, expected).items() if name.startswith("weight/")}
    optimizer = Comparison("updates from equal gradients", OPTIMIZER_TOLERANCE, of_weights)
    return [initial, gradients, Comparison("totals", GRADIENT_TOLERANCE, totals), optimizer, updates]


def _totals(result: StepResult) -> dict[str, float]:
    return {"loss": result.loss, "grad_norm": result.grad_norm} | result.metrics


def _live_shards(engine: Engine) -> list[Shard]:
    """What each rank computes with. Unlike master weights, these show a replica that was left behind."""
    weights = [shard._replace(name=f"weight/{shard.name}") for shard in engine.runner.parameter_shards()]
    return weights + [shard for shard in engine.shards(with_copies=True) if shard.name.startswith("buffer/")]


def _restore(engine: Engine, expected: Expected) -> None:
    _fill(engine.shards(with_copies=True), expected.before)
    engine.runner.all_gather_params()


def _fill(shards: Iterable[Shard], tensors: Tensors) -> None:
    for shard in shards:
        shard.values.copy_(tensors[shard.name][shard.box])


def _update_errors(engine: Engine, expected: Expected) -> dict[str, float]:
    before = expected.before
    moved = [
        shard._replace(values=shard.values.cpu() - before[shard.name][shard.box]) for shard in _live_shards(engine)
    ]
    return _errors(moved, {name: after - before[name] for name, after in expected.after.items()}, engine.groups.control)


def _errors(shards: Iterable[Shard], expected: Tensors, control: Control) -> dict[str, float]:
    squares = []
    for shard in shards:
        wanted = expected[shard.name][shard.box].double()
        squares.append((shard.name, float((shard.values.cpu() - wanted).square().sum()), float(wanted.square().sum())))
    wrong: dict[str, float] = defaultdict(float)
    whole: dict[str, float] = defaultdict(float)
    for rank_squares in control.gather_on_first_rank(squares):
        for name, wrong_square, whole_square in rank_squares:
            wrong[name] += wrong_square
            whole[name] += whole_square
    return control.from_rank(0, {name: _relative(wrong[name], whole[name]) for name in wrong})


def _relative(wrong_square: float, whole_square: float) -> float:
    if not whole_square:  # only zeros equal zeros
        return math.inf if wrong_square else 0.0
    return math.sqrt(wrong_square / whole_square)
