"""`attnres tune` on real ranks and workers. Which setting wins depends on the clock, so nothing here asks that."""

import json
import os
import signal
from functools import partial

import pytest

from attnres_train.commands.main import main
from attnres_train.config.typed import as_plain, flatten
from attnres_train.loading import load_config
from attnres_train.schema.keys import is_non_semantic
from attnres_train.schema.recipe import Recipe
from ranks import exit_codes, run_command, started_command, wait_until
from small import metrics_of

ONLY_MICROBATCHES = "--keep parallel --keep model --keep train.compile --keep train.fast_paths --keep train.recompute"


@pytest.fixture(autouse=True)
def without_tritons_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def tune_words(train_words, tmp_path):
    return lambda words="": ["tune", *train_words(words)[1:], "--out", str(tmp_path / "tuned")]


def set_variable(name, value):
    """Runs inside a rank, since the server that forks the ranks keeps the environment of its own start."""
    os.environ[name] = value


def trials_in(folder):
    return json.loads((folder / "trials.json").read_text())["trials"]


@pytest.mark.slow
def test_each_fault_is_recorded_with_its_cause_and_the_search_goes_on(tune_words, tmp_path, monkeypatch):
    """The microbatches have 16 tokens a sequence in the first stage, and 20 in the second."""
    faults = "{error:128,segfault:64,hang:16,memory:40,wrong:80,killed:160}"
    keys = f"+residual._target_=planted.Faulty +residual.faults={faults} train.global_batch=16 train.micro_batch=2"
    stage = "stages.long.first_step=6 stages.long.train.seq_len=20"
    monkeypatch.setenv("MINE", "not-for-files")
    keys += " +residual.password=${oc.env:MINE}"
    # A hang waits this long, and so may a slow machine's step.
    words = tune_words(f"{keys} {stage} run.timeout_seconds=8 {ONLY_MICROBATCHES}")
    first, second = run_command(2, *words, before=partial(set_variable, "MINE", "not-for-files"), timeout=280)
    assert (first.code, second) == (0, (0, "", "")), first

    trials = {(each["stage"], each["keys"]["train.micro_batch"]): each for each in trials_in(tmp_path / "tuned")}
    expected = {
        ("first", 8): ("crashed", "rank 1: ValueError: a planted error"),
        ("first", 4): ("crashed", "rank 1: its process was ended by SIGSEGV"),
        ("first", 1): ("hung", "rank 1 is stuck in start (planted.py"),
        ("long", 2): ("out of memory", "rank 1: RuntimeError"),
        ("long", 4): ("other numbers", "of step 1 is"),
    }
    for setting, (status, cause) in expected.items():
        assert trials[setting]["status"] == status and cause in trials[setting]["cause"], trials[setting]
        assert not trials[setting]["won"] and f"{status}: " in first.stdout
    tuned = Recipe(load_config(name=str(tmp_path / "tuned" / "config.yaml")))
    assert [config.train.micro_batch for config in tuned.configs()] == [2, 1]
    assert not (tmp_path / "run").exists()
    assert not any("not-for-files" in path.read_text() for path in (tmp_path / "tuned").iterdir())


def test_an_interrupted_search_goes_on_and_its_configuration_learns_the_same(tune_words, train, tmp_path, capsys):
    keys = "model.layers=2 parallel.pp=2 parallel.vpp=2 train.recompute=full train.global_batch=2"
    words, out = tune_words(f"{keys} --keep train.compile --keep train.fast_paths"), tmp_path / "tuned"
    with started_command(2, words, tmp_path) as processes:
        wait_until(lambda: (out / "config.yaml").exists(), timeout=200)
        processes[1].terminate()
        assert exit_codes(processes) == [1, 1]
    assert "interrupted" in (tmp_path / "0.log").read_text()
    kept = trials_in(out)
    assert [each["status"] for each in kept[:2]] == ["ok", "ok"]

    first, _ = run_command(2, *words, before=partial(set_variable, "MINE", "not-for-files"), timeout=280)
    assert first.code == 0 and first.stdout.count("from the earlier start") == len(kept), first
    trials = trials_in(out)
    assert [each["timed_steps"] for each in trials[: len(kept)]] == [each["timed_steps"] for each in kept]
    assert {each["status"] for each in trials} == {"ok", "refused"}
    assert not any(each["keys"]["model.fp8"] for each in trials)
    layout = [f"parallel.{name}" for name in ("tp", "cp", "ep", "pp", "vpp", "schedule")]  # the clock ranks them
    for keys_tried in (["train.recompute"], layout, ["parallel.overlap"], ["model.backend"]):
        assert len({tuple(each["keys"][key] for key in keys_tried) for each in trials}) > 1

    given, tuned = load_config(tune_words(keys)[1:-2]), load_config(name=str(out / "config.yaml"))
    changed = [key for key, value in flatten(as_plain(tuned)).items() if value != flatten(as_plain(given))[key]]
    assert all(map(is_non_semantic, changed))
    train(2, keys, name="given")
    assert [each.code for each in run_command(2, "train", "-cn", out / "config.yaml")] == [0, 0]
    losses = [[row["loss"] for row in metrics_of(tmp_path / name)] for name in ("run", "given")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    # The speeds are fitted to the configuration that was written.
    assert main(["plan", "--json", "--cluster", str(out), "-cn", str(out / "config.yaml")]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["speeds"]["assumed"] == {"routing-spread": 0.2} and planned["not_modelled"] == []

    (out / "config.yaml").write_text("# mine")
    assert "has been changed" in run_command(2, *words)[1].stderr
    assert "another `optim` section" in run_command(2, *words, "optim.lr=0.5")[1].stderr
    assert (out / "config.yaml").read_text() == "# mine"


@pytest.mark.slow
def test_a_run_with_its_own_class_is_tuned_in_its_second_stage_and_resumes(train_words, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "beside.py").write_text("from attnres_train import Callback\nclass Mine(Callback): ...")
    (tmp_path / "conf" / "mine.yaml").write_text("callbacks: {mine: {_target_: beside.Mine}}")
    keys = "model.layers=1 train.micro_batch=1 stages.b.first_step=2 stages.b.train.micro_batch=2"
    words = ["-cn", tmp_path / "conf" / "mine.yaml", *train_words(keys)[1:]]
    assert run_command(1, "train", *words, "train.stop_at=2")[0].code == 0
    (outcome,) = run_command(1, "tune", *words, "--out", tmp_path / "tuned", "--minutes", "0.001")
    assert outcome.code == 0 and {trial["stage"] for trial in trials_in(tmp_path / "tuned")} == {"b"}, outcome
    (outcome,) = run_command(1, "train", "-cn", tmp_path / "tuned" / "config.yaml")
    assert outcome.code == 0 and "after step 2" in outcome.stdout, outcome


@pytest.mark.slow
def test_a_stage_that_cannot_run_ends_the_search_and_is_named(tune_words, tmp_path):
    keys = "+residual._target_=planted.Faulty +residual.faults={killed:20} train.micro_batch=1"
    (outcome,) = run_command(1, *tune_words(f"{keys} stages.long.first_step=6 stages.long.train.seq_len=20"))
    assert outcome.code == 1 and "in stages.long" in outcome.stderr and "out of memory" in outcome.stderr
    assert trials_in(tmp_path / "tuned")[-1]["status"] == "out of memory"
    assert not (tmp_path / "tuned" / "config.yaml").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--minutes 0", "--minutes 0"),
        ("--minutes nan", "--minutes nan"),
        ("--keep optim.lr", "--keep optim.lr"),
        ("parallel.pp=2", "parallel.pp=2"),
        ("data.paths=[]", "names no data"),
        ("run.dir={tmp_path}", "lies in run.dir"),
    ],
)
def test_bad_input_leaves_nothing_behind(tune_words, tmp_path, capsys, words, complaint):
    handler = signal.getsignal(signal.SIGINT)
    assert main(tune_words(words.format(tmp_path=tmp_path))) == 2
    assert complaint in capsys.readouterr().err
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("name", ["config.yaml", "trials.json", "cluster.json"])
def test_a_users_file_is_not_replaced(tune_words, tmp_path, name):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned" / name).write_text("{}")
    (outcome,) = run_command(1, *tune_words())
    assert outcome.code == 2 and name in outcome.stderr
    assert (tmp_path / "tuned" / name).read_text() == "{}"
