"""The report's verdicts and intervals, against scipy and on simulated runs whose truth is known."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from attnres_train.commands.main import main
from attnres_train.report.comparison import compare
from attnres_train.report.loss_plots import gap_curves, loss_curves, styles_of
from attnres_train.report.runs import Run, load_runs
from made_up_runs import PFLOPS_DAY, row


@pytest.fixture
def make_seeds(make_run):
    def make(settings, losses, first_seed=0):
        for seed, loss in enumerate(losses, first_seed):
            own = settings.format(seed=seed)
            make_run(f"{own.replace('/', '_')}-{seed}", f"{own} run.seed={seed}", loss=loss)

    return make


def test_the_best_settings_are_compared_in_pairs(make_seeds, make_run, tmp_path, capsys):
    prenorm, block = [2.0, 2.3, 2.6], [1.98, 2.27, 2.575]
    make_seeds("residual.name=prenorm", prenorm)
    make_seeds("residual.name=prenorm optim.lr=0.2", [2.1])  # its mean is lower, but only by its seed
    make_seeds("residual.name=prenorm train.steps=125", [1.0, 1.0, 1.0])
    make_seeds("residual.query_lr_multiplier=0.2", block)
    make_seeds("residual.query_lr_multiplier=1", [2.1, 2.4, 2.7])
    make_seeds("residual.query_lr_multiplier=5", [1.5, math.nan, 1.5])
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0

    (verdict,) = json.loads((tmp_path / "out" / "report.json").read_text())["verdicts"]
    expected = stats.ttest_rel(block, prenorm)
    assert (verdict["scheme"], verdict["baseline"], verdict["pairs"]) == ("block", "prenorm", 3)
    assert verdict["difference"] == pytest.approx(-0.025)
    assert verdict["standard_error"] == pytest.approx(-0.025 / expected.statistic)
    assert verdict["interval"] == pytest.approx(list(expected.confidence_interval()))
    assert "(best of 3: residual.query_lr_multiplier=0.2) is better than prenorm" in verdict["sentence"]
    page = (tmp_path / "out" / "index.html").read_text()
    assert verdict["sentence"] in capsys.readouterr().out and page.index(verdict["sentence"]) < page.index("<h2>")


def test_where_no_difference_is_shown_it_says_how_many_seeds_would_settle_it(make_seeds, summary):
    make_seeds("residual.name=prenorm", [2.0, 2.0, 2.0])
    make_seeds("", [2.0, 1.99, 1.98])
    (verdict,) = summary()["verdicts"]
    seeds = verdict["seeds_to_settle"]
    assert "no difference shown" in verdict["sentence"] and f"About {seeds} paired seeds" in verdict["sentence"]
    power = [stats.nct.cdf(-stats.t.ppf(0.975, n - 1), n - 1, -math.sqrt(n)) for n in (seeds - 1, seeds)]
    assert power[0] < 0.8 <= power[1]


def test_a_verdict_names_another_rate_and_the_time_and_the_page_draws_its_pairs(make_run, summary, tmp_path):
    arms = {"residual.name=prenorm": ([2.0, 2.3, 2.6], 50), "optim.lr=0.2": ([1.98, 2.27, 2.575], 60)}
    for keys, (losses, seconds) in arms.items():
        for seed, loss in enumerate(losses):
            make_run(f"{keys}{seed}", f"{keys} run.seed={seed}", rows=[row(100, 3, val_loss=loss, seconds=seconds)])
    report = summary()
    (verdict,) = report["verdicts"]
    assert verdict["time_ratio"] == pytest.approx(1.2) and "block took 1.20 times as long" in verdict["sentence"]
    assert "They also differ in optim.lr (0.2 against 0.1)." in verdict["sentence"]
    assert report["experiments"][1]["against_prenorm"]["interval"] == verdict["interval"]
    comparison = compare(load_runs([tmp_path / "runs"]))
    band = gap_curves(comparison, styles_of(comparison.experiments)).axes[0].collections[0].get_paths()[0].vertices
    assert (band[:, 1].min(), band[:, 1].max()) == pytest.approx(verdict["interval"])


def test_a_fit_names_the_size_that_has_only_one_seed(make_run, summary):
    for layers, seed in [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0)]:
        make_run(f"{layers}-{seed}", f"model.layers={layers} run.seed={seed}", 3 - layers / 2 + seed / 9, 4**layers)
    (note,) = summary()["notes"]
    assert "one seed" in note and note.endswith("#3 block, model.layers=3.")


def test_without_pairs(make_seeds, summary):
    prenorm, block = [2.0, 2.1, 2.05], [2.4, 2.5, 2.7, 2.6]
    make_seeds("residual.name=prenorm", prenorm)
    make_seeds("", block, first_seed=10)
    make_seeds("residual.name=full", [1.9], first_seed=1)
    unpaired, alone = summary()["verdicts"]
    assert unpaired["interval"] == pytest.approx(stats.ttest_ind(block, prenorm, equal_var=False).confidence_interval())
    assert unpaired["pairs"] == 0 and "is worse than prenorm" in unpaired["sentence"]
    assert (alone["difference"], alone["interval"], alone["pairs"]) == (pytest.approx(-0.2), None, 1)
    assert "no difference shown" in alone["sentence"]


@pytest.mark.parametrize("key", ["fork_from", "init_from"])
def test_runs_that_begin_from_their_own_seeds_run_are_one_experiment(make_seeds, summary, tmp_path, key):
    for scheme, losses in {"prenorm": [2.0, 2.5], "block": [1.9, 2.41]}.items():
        make_seeds(f"residual.name={scheme}", [3.0, 3.0])
        parent = tmp_path / "runs" / f"residual.name={scheme}-{{seed}}"
        make_seeds(f"residual.name={scheme} train.steps=120 checkpoint.{key}={parent}", losses)
    found = summary()
    assert [len(experiment["runs"]) for experiment in found["experiments"]] == [2] * 4
    assert [(verdict["pairs"], verdict["difference"]) for verdict in found["verdicts"]] == [(2, pytest.approx(-0.095))]


def test_real_cool_downs_are_compared(train, tmp_path):
    keys = "model.layers=1 diagnostics.every=0 optim.schedule=wsd"
    for scheme in ("prenorm", "block"):
        for seed in (0, 1):
            own, trunk = f"{keys} residual={scheme} run.seed={seed}", f"trunk-{scheme}-{seed}"
            train(1, f"{own} train.steps=3 optim.decay_steps=0", trunk)
            train(
                1, f"{own} train.steps=5 optim.decay_steps=2 checkpoint.fork_from={tmp_path / trunk}", f"cool-{trunk}"
            )
    (verdict,) = compare(load_runs([tmp_path])).verdicts
    assert verdict.found.pairs == 2 and all(run.step == 5 for run in verdict.ours.runs + verdict.baseline.runs)


def test_the_training_loss_is_a_mean_and_curves_mark_the_stages(make_run, tmp_path):
    rows = [row(step, 9.0, **{"train/mean_loss": mean}) for step, mean in [(1, 5), (94, 4), (98, 3), (100, 1.5)]]
    make_run("one", "stages.long.first_step=61 stages.anneal.after_tokens=9000", rows=rows)
    (experiment,) = compare(load_runs([tmp_path / "runs"])).experiments
    assert experiment.final("loss").mean == pytest.approx((4 * 3 + 2 * 1.5) / 6)
    axes = loss_curves(styles_of([experiment]), "loss").axes[0]
    assert {text.get_text(): text.xy[0] for text in axes.texts} == pytest.approx({"long": 6000, "anneal": 9000})


def simulated_ladder(random, seeds):
    """Block is worth 1.25 times the compute. A seed moves both arms by four times what it moves one."""
    runs = []
    for layers, compute in enumerate([1, 4, 16], 1):
        for seed in range(seeds):
            shared = random.normal(0, 0.008)
            for scheme, worth in {"prenorm": 1, "block": 1.25}.items():
                loss = 2 * (worth * compute) ** -0.06 + shared + random.normal(0, 0.002)
                config = {"residual.name": scheme, "model.layers": layers, "run.seed": seed}
                metrics = {
                    "val_loss": {1: loss},
                    "flops": {1: compute * PFLOPS_DAY},
                    "tokens": {1: 1},
                    "seconds": {1: 1},
                }
                runs.append(Run(f"{scheme}{layers}{seed}", config, "finished", 1, metrics, 0, {}))
    return compare(runs, [160 * PFLOPS_DAY])


@pytest.mark.parametrize("seeds", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_intervals_cover_the_truth_nineteen_times_in_twenty(seeds):
    random, studies = np.random.default_rng(seeds), 400
    hits = np.zeros(3)
    for _ in range(studies):
        comparison = simulated_ladder(random, seeds)
        scaling = comparison.scaling
        intervals = [
            comparison.verdicts[0].found.interval,
            scaling.multipliers[1].interval,
            scaling.predictions[0].interval,
        ]
        truths = [2 * (1.25**-0.06 - 1), 1.25, 2 * 160**-0.06]
        hits += [low <= truth <= high for (low, high), truth in zip(intervals, truths, strict=True)]
    verdicts, multipliers, predictions = hits / studies
    # Three standard errors of a share of 0.95 are 0.033. A prediction takes the wider of two intervals.
    assert (verdicts, multipliers) == pytest.approx((0.95, 0.95), abs=0.033) and predictions > 0.917
