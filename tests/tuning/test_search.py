"""The search's choices on simulated machines, whose steps take what a formula says."""

import math
import random
import statistics
from dataclasses import replace

import pytest

from attnres_train.planning.limits import not_modelled
from attnres_train.planning.measured import GemmSpeeds, Measured, StepFit
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.speeds import Speeds
from attnres_train.planning.stage_keys import periods_of
from attnres_train.planning.timing import step_seconds
from attnres_train.schema.recipe import Recipe
from attnres_train.tuning.bench import Bench
from attnres_train.tuning.fit import FittedSpeeds, fit_to
from attnres_train.tuning.search import Search
from attnres_train.tuning.setting import Setting
from attnres_train.tuning.verdicts import TOLERANCES, Trial, disagreement
from small import small_config

FLAT = GemmSpeeds((1,), (1,), ((1e11,),))
MACHINE = Measured("cpu", "simulated", "float32", 1, 1, 2**40, 1e11, FLAT, FLAT, 1e11, 1e10)


class SimulatedBench(Bench):
    def __init__(self, config, seconds, drift, seed):
        self.config, self.plain, self.taken = config, {}, []
        self.seconds, self.drift, self.random = seconds, drift, random.Random(seed)

    def take(self, setting, period, change, to_beat=math.inf, is_needed=False):
        trial = Trial(period.name, change, setting.keys_in(period.number))
        seconds = self.seconds(period.name, trial.keys) * self.random.gauss(1, self.drift)
        if seconds == math.inf:
            trial.status = "out of memory"
        else:
            trial.timed_steps = [seconds * self.random.gauss(1, 2 * self.drift) for _ in range(5)]
            trial.step_seconds = statistics.median(trial.timed_steps)
        self.taken.append(trial)
        return trial


def searched(keys, seconds, drift=0.0, seed=0, tries_fp8=False, kept=()):
    config = small_config(keys)
    periods = periods_of(Recipe(config))
    bench, given = SimulatedBench(config, seconds, drift, seed), Setting.given(config, periods, "cpu")
    search = Search(bench, periods, given, kept, tries_fp8, lambda _: MACHINE, lambda _: None)
    search.start()
    search.improve()
    return search.best, given, bench.taken


def test_it_finds_a_change_that_only_another_makes_room_for():
    def seconds(_, keys):
        size, paths = keys["train.micro_batch"], keys["train.fast_paths"]
        if size > (16 if "unpadded_read" in paths else 2):
            return math.inf
        return (1 + 4 / size) * (1.3 if keys["train.recompute"] != "none" else 1) * 0.9 ** ("unpadded_read" in paths)

    best, _, _ = searched("train.global_batch=64 train.recompute=full", seconds, drift=0.005)
    assert (best.keys_in(0)["train.micro_batch"], best.keys_in(0)["train.recompute"]) == (16, "none")


def test_noise_alone_seldom_wins():
    outcomes = [searched("", lambda *_: 1.0, drift=0.02, seed=seed) for seed in range(20)]
    changes = sum(len(taken) - 2 for _, _, taken in outcomes)
    assert changes > 150 and sum(best != given for best, given, _ in outcomes) <= 0.02 * changes


def test_gains_that_are_each_within_the_noise_win_together():
    best, _, _ = searched("train.fast_paths=[]", lambda _, keys: 0.99 ** len(keys["train.fast_paths"]))
    assert len(best.shared["train.fast_paths"]) == 5  # there is no QK-clip for the sixth


def test_a_shared_key_must_work_in_every_stage():
    def seconds(stage, keys):
        return (math.inf if stage == "long" else 0.5) if keys["train.compile"] else 1.0

    best, given, taken = searched("stages.long.first_step=190 stages.long.train.seq_len=32", seconds)
    assert best == given
    assert [(each.stage, each.status) for each in taken if each.keys["train.compile"]] == [
        ("first", "ok"),
        ("long", "out of memory"),
    ]


def test_fp8_needs_a_request_and_a_kept_key_stays():
    def seconds(_, keys):
        return 0.5 ** (bool(keys["model.fp8"]) + keys["train.compile"])

    aligned = "model.head_dim=16 model.mlp_hidden=64 model.moe.expert_hidden=32"
    assert not any(trial.keys["model.fp8"] for trial in searched(aligned, seconds)[2])
    best, _, taken = searched(aligned, seconds, tries_fp8=True, kept=["train.compile"])
    assert best.shared["model.fp8"] == "current" and not any(trial.keys["train.compile"] for trial in taken)


def test_microbatches_divide_every_batch_of_a_ramp():
    ramp = "train.global_batch=16 train.start_batch=4 train.ramp_tokens=1000"
    best, _, _ = searched(ramp, lambda _, keys: 1 / keys["train.micro_batch"])
    assert best.keys_in(0)["train.micro_batch"] == 4


@pytest.mark.parametrize(
    ("losses", "norms", "cause"),
    [
        ([2.00001, 1], [3, 3.001], None),
        ([2, 1.001], [3, 3], "the loss of step 2"),
        ([2, 1], [3.03, 3], "the gradient norm of step 1"),
        ([2, math.nan], [3, 3], "the loss of step 2 is nan"),
    ],
)
def test_numbers_must_agree_with_the_plain_paths(losses, norms, cause):
    plain = Trial("first", "", {}, losses=[2, 1, 0.5], grad_norms=[3, 3, 3])
    found = disagreement(replace(plain, losses=losses, grad_norms=norms), plain, TOLERANCES["float32"])
    assert found is None if cause is None else found.startswith(cause)


@pytest.mark.parametrize("truth", [StepFit((), 1e-4, 7, 1e-3, 3), StepFit((), 3e-5, 0, 4e-4, 0)])
def test_a_fit_to_one_width_gives_the_simulated_machines_step_at_another(truth):
    def step(config, fit):
        setup = Setup(config, Cluster.of(replace(MACHINE, fits=(fit,))))
        return step_seconds(setup), Speeds(setup).update(0)

    narrow, wide = small_config(), small_config("model.hidden=256")
    seconds, update = step(narrow, truth)
    fit = fit_to(MACHINE, StepFit((), 1e-4, 0, 1e-3, 1), narrow, seconds - update, update)
    assert step(wide, fit) == pytest.approx(step(wide, truth), rel=1e-3)


@pytest.mark.parametrize("lucky", [{"train.fast_paths": []}, {"train.micro_batch": 1}])
def test_the_speeds_are_fitted_to_the_chosen_setting_and_not_to_a_lucky_trial(lucky):
    config = small_config("train.micro_batch=2")
    (period,) = periods_of(Recipe(config))
    chosen = Setting.given(config, [period], "cpu")
    timings = [({}, 1.1), ({}, 1.0), (lucky, 0.9), ({"train.compile": True}, 1.6), ({"train.compile": True}, 1.4)]
    trials = [
        Trial(period.name, "", chosen.changed(0, keys).keys_in(0), step_seconds=seconds, update_seconds=0.01)
        for keys, seconds in timings
    ]
    fixed = StepFit((), launch_seconds=1e-2, activation_trips=0, update_seconds=0.01, update_trips=1)
    cluster = Cluster.of(FittedSpeeds(MACHINE, fixed, trials, period).under(chosen))
    for compiles, seconds in {False: 1.0, True: 1.4}.items():
        setup = Setup(chosen.changed(0, {"train.compile": compiles}).applied_to(config), cluster)
        assert not_modelled(setup) == [] and step_seconds(setup) == pytest.approx(seconds, rel=0.01)
