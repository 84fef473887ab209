"""`train --multirun`."""

import gc
import json
import shutil
import weakref

import pytest

from attnres_parallel.params.buffer import ParamAndGradBuffer
from attnres_parallel.runtime.errors import InputError
from attnres_train.commands.main import main
from attnres_train.loading import load_sweep
from ranks import run_ranks
from small import metrics_of, status_of


def folders(words):
    return [config.run.dir for config in load_sweep(words.split(), [], None)]


def test_each_run_gets_a_folder():
    assert folders("residual=block,prenorm run.seed=range(2) data.paths=[a,b] run.dir=扫描/a=1") == [
        f"扫描/a=1/{scheme}-seed{seed}" for scheme in ("block", "prenorm") for seed in (0, 1)
    ]
    assert folders("run.seed=1,2 run.dir=runs/s${run.seed}") == ["runs/s1", "runs/s2"]
    with pytest.raises(InputError, match="2 runs of the sweep would share"):
        folders("run.seed=1,2 run.dir=runs/${residual.name}")
    with pytest.raises(InputError, match="residual=blok does not exist"):
        folders("residual=block,blok")


def test_a_sweep_equals_its_runs_skips_finished_ones_and_feeds_the_report(train, tmp_path):
    sweep = "--multirun residual=block,prenorm run.seed=0,1 model.layers=2 parallel.pp=2 train.steps=2"
    train(2, f"{sweep} train.stop_at=1".replace("run.seed=0,1", "run.seed=range(1,2)"))
    assert "after step 1" in train(2, sweep).stdout
    runs = sorted((tmp_path / "run").iterdir())
    assert [status_of(run)["state"] for run in runs] == ["finished"] * 4

    train(2, "residual=prenorm model.layers=2 run.seed=1 parallel.pp=2 train.steps=2", "alone")
    assert runs[-1].name == "prenorm-seed1"
    assert [row["loss"] for row in metrics_of(runs[-1])] == [row["loss"] for row in metrics_of(tmp_path / "alone")]

    shutil.rmtree(runs[0] / "checkpoints")
    assert train(2, sweep).stdout.count("is finished") == 4
    assert not (runs[0] / "checkpoints").exists()

    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report")]) == 0
    assert "prenorm-seed1" in (tmp_path / "report" / "index.html").read_text()
    assert "block" in json.dumps(json.loads((tmp_path / "report" / "report.json").read_text()))


def test_a_run_that_diverges_does_not_stop_the_others(train, tmp_path):
    outcome = train(2, "-m optim.lr=1e30,1e-3 train.max_skipped_steps=0", code=1)
    assert "1 of 2 runs failed" in outcome.stderr
    assert sorted(status_of(run)["state"] for run in (tmp_path / "run").iterdir()) == ["failed", "finished"]


def test_a_stopped_sweep_still_says_that_a_run_failed(train, tmp_path):
    (tmp_path / "run" / "lr0.001").mkdir(parents=True)
    (tmp_path / "run" / "lr0.001" / "STOP").touch()
    assert "1 of 3 runs failed" in train(1, "-m optim.lr=1e30,1e-3,1e-2 train.max_skipped_steps=0", code=1).stderr
    assert sorted(status_of(run)["state"] for run in (tmp_path / "run").iterdir()) == ["failed", "stopped"]


def arenas_left_after(words):
    buffers, build = [], ParamAndGradBuffer.__init__
    ParamAndGradBuffer.__init__ = lambda self, *args: build(self, *args) or buffers.append(weakref.ref(self.gradients))
    assert main(words) == 0
    gc.collect()
    return len(buffers), sum(buffer() is not None for buffer in buffers)


def test_a_finished_run_frees_its_memory(train_words):
    ((made, left),) = run_ranks(1, arenas_left_after, train_words("-m run.seed=0,1 train.steps=1"))
    assert (made > 0, left) == (True, 0)
