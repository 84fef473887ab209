"""Fits the simulation to real steps, for what the speeds of GEMMs, attention and links do not explain.

That time has a part that no size changes, which a model with almost no arithmetic shows, and a part that grows with
the activations, which is the rest of a trial's step. With the two apart, the fit carries over to other sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from attnres_train.loading import load_config
from attnres_train.planning.limits import unseen_keys
from attnres_train.planning.measured import Measured, StepFit
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.speeds import Speeds
from attnres_train.planning.stage_keys import PlannedPeriod, with_flat_keys
from attnres_train.planning.timing import step_seconds
from attnres_train.schema.config import Config
from attnres_train.tuning.setting import Setting
from attnres_train.tuning.verdicts import Trial

_SMALLEST = (
    "model.layers=4 model.hidden=32 model.head_dim=16 model.mlp_hidden=32 model.moe.expert_hidden=32 "
    "model.moe.experts=4 train.seq_len=16 train.micro_batch=1 train.global_batch=2 train.compile=false"
)
_TRIPS = (0, 1, 4, 16, 64, 256, 4096)


@cache
def smallest_model() -> Config:
    return load_config(_SMALLEST.split())


def fixed_costs(
    measured: Measured, config: Config, steps: Mapping[str, tuple[float, float]]
) -> tuple[Measured, StepFit]:
    """`steps` has the seconds of the passes and the update of `config`, the smallest model, by `train.recompute`."""
    fit = StepFit((), launch_seconds=0, activation_trips=0, update_seconds=steps["none"][1], update_trips=1)
    cluster = replace(Cluster.of(measured), world=1)

    def launch_seconds(recompute: str, passes: float) -> float:
        def passes_with(launch: float) -> float:
            recomputing = with_flat_keys(config, {"train.recompute": recompute})
            return _simulate(recomputing, cluster, replace(fit, launch_seconds=launch))[0]

        return _solve(passes_with, passes, (passes / 10**5, passes / 1000, passes / 100, passes))

    launches = {recompute: launch_seconds(recompute, passes) for recompute, (passes, _) in steps.items()}
    factors = {recompute: seconds / launches["none"] for recompute, seconds in launches.items()}
    return replace(measured, launch_factors=factors), replace(fit, launch_seconds=launches["none"])


def fit_to(measured: Measured, fixed: StepFit, config: Config, passes: float, update: float) -> StepFit:
    """To a step of `config` on the whole job. The fixed part shrinks if it alone is longer than that step."""
    cluster = Cluster.of(measured)
    fit = replace(fixed, keys=unseen_keys(config, measured.device))

    def solved(field: str, half: int, wanted: float, values: Sequence[float]) -> StepFit:
        def seconds(value: float) -> float:
            return _simulate(config, cluster, replace(fit, **{field: value}))[half]  # type: ignore[arg-type]

        return replace(fit, **{field: _solve(seconds, wanted, values)})  # type: ignore[arg-type]

    fit = solved("activation_trips", 0, passes, _TRIPS)
    if not fit.activation_trips:
        fit = solved("launch_seconds", 0, passes, (0, fit.launch_seconds / 2, fit.launch_seconds))
    fit = solved("update_trips", 1, update, (0, _TRIPS[-1]))
    if not fit.update_trips:
        fit = solved("update_seconds", 1, update, (0, fit.update_seconds))
    return fit


class FittedSpeeds:
    """The measured speeds, with a fit to one of the main stage's trials with compilation, and to one without."""

    def __init__(self, measured: Measured, fixed: StepFit, trials: Sequence[Trial], main: PlannedPeriod) -> None:
        """`trials` grows as the search goes on."""
        self._measured = measured
        self._fixed = fixed
        self._trials = trials
        self._main = main
        self._fits: dict[int, StepFit] = {}  # by the trial's `id`

    def under(self, setting: Setting) -> Measured:
        """That setting's own trial goes before a faster one, whose lead the search has put down to noise."""
        if self._main.config.parallel.engine != "megatron":  # the simulation is the default engine's
            return self._measured
        own = setting.keys_in(self._main.number)
        good = [trial for trial in self._trials if trial.stage == self._main.name and trial.status == "ok"]
        best_last = sorted(good, key=lambda trial: (trial.keys == own, -trial.seconds))
        chosen = {trial.keys["train.compile"]: trial for trial in best_last}
        for trial in chosen.values():
            if id(trial) not in self._fits:
                update = trial.update_seconds or 0
                config = with_flat_keys(self._main.config, trial.keys)
                self._fits[id(trial)] = fit_to(self._measured, self._fixed, config, trial.seconds - update, update)
        return replace(self._measured, fits=tuple(self._fits[id(trial)] for trial in chosen.values()))


def _simulate(config: Config, cluster: Cluster, fit: StepFit) -> tuple[float, float]:
    """The seconds of the passes, and of the update."""
    assert cluster.measured
    setup = Setup(config, replace(cluster, measured=replace(cluster.measured, fits=(fit,))))
    update = max(map(Speeds(setup).update, range(config.parallel.pp)))
    return step_seconds(setup) - update, update


def _solve(seconds: Callable[[float], float], wanted: float, values: Sequence[float]) -> float:
    """`seconds` rises with its value, and is about straight between these."""
    return float(np.interp(wanted, [seconds(value) for value in values], values))
