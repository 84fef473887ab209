"""`attnres study`: its ladder and its grids on formulas, and the whole command on real ranks."""

import json
import math
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.report import pictures
from attnres_train.report.estimates import difference_of
from attnres_train.report.runs import load_runs
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.study import job
from attnres_train.study.agenda import TUNING_SEED, Agenda, StudyRun, most_tuning_runs
from attnres_train.study.ladder import plan_ladder, small_run
from attnres_train.study.study import Request, Study
from attnres_train.study.summary import advice, advised_keys, extrapolation_note, plan_as_text, rate_notes
from ranks import exit_codes, run_command, started_command, wait_until
from small import status_of


@pytest.mark.parametrize(
    ("keys", "budget", "ranks"),
    [("experiment=paper_48b", 1e21, 8), ("model=moonlight_16b train.steps=1e6", 1e19, 3), ("", 3e11, 1)],
)
def test_the_ladder_copies_the_model_and_stays_within_the_budget(keys, budget, ranks):
    target = load_config(keys.split())
    ladder = plan_ladder(target, budget, sizes=3, runs_a_size=6, tuning_runs=20, ranks=ranks)
    runs = [small_run(target, ladder, rung, ranks) for rung in ladder.rungs]
    flops = [
        run.train.steps * run.train.global_batch * run.train.seq_len * training_flops_per_token(run) for run in runs
    ]
    assert budget / 4 < 20 * flops[0] + 6 * sum(flops) <= budget
    assert runs[0].model.hidden < runs[1].model.hidden < runs[2].model.hidden < target.model.hidden
    for run in runs:
        assert run.layout(ranks).dp == ranks and run.optim.mup_width == runs[0].model.hidden
        assert (run.model.kinds, run.model.layers) == (target.model.kinds, target.model.layers)
        assert (run.residual, run.data) == (target.residual, target.data)


def played(loss):
    """Trains whatever is pending, on a formula, until nothing is."""
    trained, schemes = {}, {"block": True, "rezero": False}
    while (agenda := Agenda({8: 100, 16: 400}, schemes, 2, 0.001, trained.get)).pending:
        assert not trained.keys() & set(agenda.pending) and len(set(agenda.pending)) == len(agenda.pending)
        trained |= {run: loss(run) for run in agenda.pending}
    assert len({run.folder for run in trained}) == len(trained)
    assert sum(run.seed == TUNING_SEED for run in trained) <= most_tuning_runs(schemes)
    return agenda, trained


def test_grids_grow_past_their_edges_and_the_ladder_takes_the_best_rates():
    def loss(run):
        best = {"prenorm": 0.008, "block": 0.016, "rezero": 0.002}[run.scheme]
        diverges = run.scheme == "rezero" and run.lr > 0.003
        return math.inf if diverges else math.log(run.lr / best) ** 2 + math.log(8000 * (run.query_lr or 1)) ** 2

    agenda, trained = played(loss)
    best = {("prenorm", 0.008, None), ("block", 0.016, 0.000125), ("rezero", 0.002, None)}
    ladder = {run for run in trained if run.seed != TUNING_SEED}
    halved = {("prenorm", 0.004, None), ("block", 0.008, 0.0000625), ("rezero", 0.001, None)}  # for 4 times the steps
    assert ladder == {
        (width, *arm, seed) for width, arms in {8: best, 16: halved}.items() for arm in arms for seed in (0, 1)
    }
    assert agenda.best["block"].query_lr_multiplier == 1 / 128
    assert agenda.best["block"]._replace(query_lr=0.002).query_lr_multiplier is None
    assert not agenda.notes and {run.width for run in trained.keys() - ladder} == {8}
    (note,) = rate_notes(agenda.best, trained.get)  # rezero had no choice, since it diverges at PreNorm's rate
    assert f"block was tuned to optim.lr=0.016, which beat prenorm's rate of 0.008 by {math.log(2) ** 2:.3f}" in note


@pytest.mark.parametrize(("times", "lr"), [(0.5, 0.004), (1, 0.004), (2, 0.00283), (16, 0.001)])
def test_a_longer_run_gets_a_lower_rate_and_keeps_the_queries_default(times, lr):
    run = StudyRun(8, "block", 0.004, 0.002, 0).lengthened(times)
    assert (run.lr, run.query_lr_multiplier) == (lr, None)


@pytest.mark.parametrize("times", [2, 16, 30, 1000])
def test_a_longer_run_keeps_the_order_of_the_query_rates(times):
    tuned = [StudyRun(8, "block", 0.016, rate, 0) for rate in (0.0005, 0.002, 0.008, 0.032)]
    rates = [run.lengthened(times).query_lr for run in tuned]
    assert rates == sorted(rates)
    assert rates[0] == pytest.approx(0.0005 / math.sqrt(times), rel=0.01)
    assert rates[-1] == pytest.approx(0.032 / math.sqrt(times), rel=0.01)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((1.9, 1.91, 1.92), "block wins at equal tokens."),
        ((2.0, 1.99, 1.98), "Stay with it, or try --seeds 10, which is a rough guess at what would settle it."),
        ((2.009, 1.999, 1.989), "Stay with it."),  # it would take more seeds than --seeds allows
        ((2.0, 2.01, 2.02), "no scheme is shown to beat prenorm. Stay with it."),
    ],
)
def test_the_advice_follows_from_the_largest_size(losses, expected):
    found = difference_of(dict(zip("abc", losses, strict=True)), dict.fromkeys("abc", 2.0))
    assert advice([SimpleNamespace(ours=SimpleNamespace(scheme="block"), found=found)]).endswith(expected)


def test_the_plan_names_the_held_out_tokens_and_the_seeds_that_a_spare_budget_pays_for(tmp_path):
    def study(seeds):
        return Study(load_config([]), Request(1e16, 3, seeds, ("block",)), tmp_path, 1)

    first = study(3)
    text = plan_as_text(first)
    run = first.config_of(StudyRun(first.ladder.rungs[-1].width, "block", 0.01, None, 0))
    assert f"judged on {run.eval.tokens:,} held-out tokens" in text
    seeds = int(re.search(r"would pay for --seeds (\d+)", text)[1])
    assert study(seeds).ladder == first.ladder != study(seeds + 1).ladder
    assert "would pay for" not in plan_as_text(study(seeds))


def test_the_advice_says_that_it_leaves_out_the_batch(tmp_path):
    study = Study(load_config(["train.global_batch=4096"]), Request(1e13, 1, 2, ("block",)), tmp_path, 1)
    assert f"batches of {study.ladder.batch:,}, and are not adjusted for its 4,096." in extrapolation_note(study, 100)


def test_a_grid_that_finds_no_bottom_ends_and_says_so():
    agenda, _ = played(lambda run: -run.lr - (run.query_lr or 0))
    assert len(agenda.notes) == 4 and "edge of its grid" in agenda.notes[0]


@pytest.fixture
def study_words(corpus, tmp_path):
    keys = (
        "model.layers=1 model.hidden=32 model.head_dim=8 model.mlp_hidden=32 model.moe.experts=0 residual.block_size=1 "
        "train.seq_len=8 train.global_batch=2 train.micro_batch=1 train.steps=30 optim=adamw optim.lr=0.03 "
        f"data.paths=[{corpus}] run.dir={tmp_path / 'large'} run.device=cpu wandb.mode=disabled log.by_layer=false"
    )
    return [
        "study",
        *keys.split(),
        "--out",
        str(tmp_path / "study"),
        "--budget",
        "1e10",
        "--seeds",
        "2",
        "--sizes",
        "1",
    ]


def poll_often():
    job.POLL_SECONDS = 0.1
    pictures.as_png = lambda figure: b""  # rendering takes most of the time, and the report's own tests do it


def test_two_jobs_share_a_study_that_was_stopped_and_it_ends_with_keys(study_words, tmp_path):
    folder = tmp_path / "study"
    with started_command(2, study_words, tmp_path) as ranks:
        wait_until(lambda: len(list(folder.glob("tuning/*/status.json"))) > 1)
        ranks[1].terminate()
        assert exit_codes(ranks) == [1, 1]
    first_log = (tmp_path / "0.log").read_text()
    assert first_log.index("It costs at most") < first_log.index("Tuning prenorm") < first_log.index("has stopped")

    with ExitStack() as members:
        jobs = []
        for member in "01":
            (tmp_path / member).mkdir()
            words = [*study_words, "--member", member]
            jobs += members.enter_context(started_command(1, words, tmp_path / member, poll_often))
        assert exit_codes(jobs, timeout=240) == [0, 0]
    logs = [(tmp_path / member / "0.log").read_text() for member in "01"]
    begun = re.findall(r"Starting a new run in (.*)", "".join([first_log, *logs]))
    assert all("Starting a new run" in log for log in logs) and len(set(begun)) == len(begun)
    assert [status_of(run)["state"] for run in folder.glob("ladder/*")] == ["finished"] * 4
    assert "Finished at" in logs[0] and "To train on" not in logs[0]  # a longer run would spoil its pair
    assert not (tmp_path / "large").exists()

    (verdict,) = json.loads((folder / "report" / "report.json").read_text())["verdicts"]
    assert verdict["pairs"] == 2 and verdict["sentence"] in logs[0]
    conclusion = (folder / "conclusion.txt").read_text()
    assert conclusion in logs[0] and "not adjusted" not in conclusion  # the ladder has the large run's batch
    assert {run.seed for run in load_runs([folder])} == {"0", "1"}
    advised = load_config(re.search(r"  (residual.name=block.*)", conclusion)[1].split())
    trained = load_config(name=str(next(folder.glob("ladder/*block*")) / "config.yaml"))
    assert advised.optim.mup_width == trained.optim.mup_width
    assert advised.optim.lr == float(f"{trained.optim.lr * math.sqrt(trained.train.steps / 30):.3g}") < trained.optim.lr
    assert advised.residual.query_lr_multiplier == trained.residual.query_lr_multiplier
    sweeps = json.loads((folder / "report" / "tuning" / "report.json").read_text())["sweeps"]
    for sweep, grids in zip(sorted(sweeps, key=lambda sweep: sweep["key"]), (2, 1), strict=True):  # optim.lr, queries
        assert sum(len(arm["trials"]) >= 3 for arm in sweep["arms"]) == grids
    assert "another optim.beta1" in run_command(1, *study_words, "optim.beta1=0.5")[0].stderr


def test_a_kept_query_rate_is_not_tuned(tmp_path):
    target = load_config(["residual.query_lr_multiplier=0.5"])
    tuned, kept = (Study(target, Request(1e13, 1, 2, ("block",), keep), tmp_path, 1) for keep in (False, True))
    assert (tuned.schemes, kept.schemes) == ({"block": True}, {"block": False})
    run = StudyRun(kept.ladder.rungs[0].width, "block", 0.01, None, 0)
    assert kept.config_of(run).residual.query_lr_multiplier == 0.5
    assert kept.config_of(run._replace(scheme="full")).residual.query_lr_multiplier == 0.5
    assert kept.config_of(run._replace(query_lr=0.002)).residual.query_lr_multiplier is None


@pytest.mark.parametrize(("scheme", "query_lr"), [("block", 0.002), ("full", 0.0005), ("full", None)])
def test_the_advised_keys_give_the_large_run_the_scheme_that_was_studied(scheme, query_lr, tmp_path):
    words = ["residual.weighting=sigmoid", "residual.key_norm=false", "residual.query_lr_multiplier=0.5"]
    study = Study(load_config(words), Request(1e13, 1, 2, (scheme,)), tmp_path, 1)
    best = StudyRun(study.ladder.rungs[0].width, scheme, 0.01, query_lr, 0)
    assert load_config([*words, *advised_keys(study, best)]).residual == study.config_of(best).residual


def test_a_stages_own_rate_is_advised_in_proportion(tmp_path):
    words = [
        "optim.lr=0.004",
        "stages={late:{first_step:100,optim:{lr:1e-3}},long:{first_step:150,train:{seq_len:256}}}",
    ]
    study = Study(load_config(words), Request(1e13, 1, 2, ("block",)), tmp_path, 1)
    best = StudyRun(study.ladder.rungs[0].width, "block", 0.016, 0.002, 0)
    stages = load_config([*words, *advised_keys(study, best)]).stages
    assert (stages["late"].optim, stages["long"].optim) == ({"lr": 0.004}, {})


def test_more_seeds_join_a_study_on_its_own_ladder_if_the_budget_pays(tmp_path):
    def opened(budget, seeds):
        return Study(load_config([]), Request(budget, 1, seeds, ("block",)), tmp_path, 1)

    first = opened(1e11, 3)
    first.create()
    with pytest.raises(InputError, match="Raise --budget") as refusal:
        opened(1e11, 100)
    enough = float(re.search(r"up to (\S+) FLOPs", str(refusal.value))[1])
    assert opened(enough, 100).ladder == first.ladder
    for budget, seeds in [(enough, 3), (1e11, 2)]:
        with pytest.raises(InputError, match="holds a study with another"):
            opened(budget, seeds)


def test_check_prints_the_plan_and_a_small_budget_is_told_the_least(study_words, tmp_path, capsys):
    assert main([*study_words, "--budget", "1000"]) == 2
    least = re.search(r"needs (\S+) FLOPs", capsys.readouterr().err)[1]
    assert main([*study_words, "--budget", least, "--check"]) == 0
    assert "It costs at most" in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--budget nan", "--budget nan"),
        ("--seeds 1", "--seeds 1"),
        ("--sizes 8", "no 8 narrower copies"),
        ("--scheme blok", "blok must be one of"),
        ("data.val_fraction=0", "holds nothing out"),
    ],
)
def test_bad_input_leaves_nothing_behind(study_words, tmp_path, capsys, words, complaint):
    assert main([*study_words, *words.split()]) == 2
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())
