"""A user's own scheme, sublayer, optimizer and callbacks, from examples/extending."""

import signal
import sys
from pathlib import Path

import pytest
import torch

import attnres_train
from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train import Callback
from attnres_train.loading import load_config
from ranks import run_command, run_ranks
from small import SMALL, engine_for, gradients_of, metrics_of, random_batch, state_of, status_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "extending"
MINE = f"-cn {EXAMPLE / 'mine.yaml'}"
COUNTER = f"-cd {Path(__file__).parent} callbacks.counter._target_=test_extending.Counter"


class Counter(Callback):
    def __init__(self, stop_at=0, fail_at=0, name="count"):
        self.count, self.stop_at, self.fail_at, self.name = 0, stop_at, fail_at, name

    def on_start(self, trainer):
        print(f"starting at {trainer.step}")

    def after_step(self, trainer):
        self.count += 1
        trainer.log({self.name: self.count, "seen": trainer.step})
        if trainer.rank == 1 and trainer.step == self.stop_at:
            trainer.stop("enough")
        if trainer.rank == 1 and trainer.step == self.fail_at:
            raise KeyError("oops")

    def on_end(self, trainer):
        print(f"ending at {trainer.step}")

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_callback_logs_stops_and_resumes_with_its_state(train, tmp_path):
    printed = train(2, f"{COUNTER} callbacks.counter.stop_at=2 log.every=0").stdout
    assert "starting at 0" in printed and "ending at 2" in printed
    assert status_of(tmp_path / "run") == {"state": "stopped", "step": 2, "reason": "callback: enough"}
    assert "starting at 2" in train(1, f"{COUNTER} log.every=0").stdout
    assert [(row["count"], row["seen"]) for row in metrics_of(tmp_path / "run")] == [(n, n) for n in range(1, 7)]


def test_a_callback_that_fails_on_one_rank_loses_no_step(train_words, train):
    outcomes = run_command(2, *train_words(f"{COUNTER} callbacks.counter.fail_at=4"))
    assert all(each.code == 1 and "callbacks.counter failed with KeyError" in each.stderr for each in outcomes)
    assert "after step 4" in train(1).stdout
    assert "metric loss already" in train(1, f"{COUNTER} callbacks.counter.name=loss", "other", code=1).stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("callbacks.a._target_=nowhere.A", "cannot be imported"),
        ("callbacks.a._target_=os.system", "subclass of Callback"),
        ("callbacks.a._target_=Counter", "a module and a class"),
        ("callbacks.a.every=1", "needs the key _target_"),
        (f"{COUNTER} callbacks.counter.stopat=1", "stopat"),
        (f"{MINE} residual.frist_scale=1", "frist_scale"),
        ("residual.first_scale=1", "Unknown key residual.first_scale"),
        (f"{MINE} optim._target_=mine.Nothing", "has no Nothing"),
        ("model.mlp=squared_relu", "model.custom"),
    ],
    ids=lambda text: text.split()[-1],
)
def test_a_wrong_target_is_refused_before_anything_is_written(train, tmp_path, keys, message):
    assert message in train(1, keys, code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_group_on_the_command_line_replaces_the_files_class():
    config = load_config(["residual=prenorm", "optim=adamw"], name=str(EXAMPLE / "mine.yaml"))
    assert (config.residual.name, config.residual._target_, config.optim._target_) == ("prenorm", None, None)


def test_the_example_equals_one_process_and_can_be_planned():
    for world, words in [(4, "verify parallel.tp=2 parallel.pp=2 model.layers=2"), (1, "plan --world 4")]:
        outcome = run_command(world, *words.split(), *MINE.split(), "run.device=cpu")[0]
        assert outcome.code == 0, outcome.stderr


def one_update():
    config = load_config([*SMALL.split(), "optim.clip_norm=0.01"], name=str(EXAMPLE / "mine.yaml"))
    with engine_for(config) as engine:
        before = state_of(engine)
        norm = engine.compute_gradients(engine.own_rows(random_batch(config))).grad_norm
        gradients = gradients_of(engine)
        engine.update(0.5, norm, 0)
        return before, {name: each * 0.01 / norm for name, each in gradients.items()}, state_of(engine)


def test_the_users_rule_gets_clipped_gradients_and_whole_matrices():
    before, gradients, after = run_ranks(2, one_update)[0]
    for name, decay, scale in [("layers.0.mlp.up", 0.1, True), ("head", 0.1, False), ("output.shortcut", 0, False)]:
        direction = gradients[name] / (gradients[name].norm() if scale else 1)
        torch.testing.assert_close(
            after[f"weight/{name}"], before[f"weight/{name}"] * (1 - 0.5 * decay) - 0.5 * direction
        )


def imports_mine(words):
    from ranks import outcome_of

    sys.path.append(str(EXAMPLE))
    return outcome_of(words), "mine" in sys.modules


def test_the_example_resumes_exactly_and_its_module_is_imported_only_on_request(train, tmp_path):
    train(2, f"{MINE} parallel.pp=2", "whole")
    train(2, f"{MINE} parallel.pp=2 train.stop_at=4")
    train(2, f"-cd {EXAMPLE} -cn {tmp_path / 'run' / 'config.yaml'} train.stop_at=null")
    whole, resumed = (metrics_of(tmp_path / name)[-1] for name in ("whole", "run"))
    assert (whole["loss"], whole["val_loss"]) == (resumed["loss"], resumed["val_loss"]) and "best_val_loss" in resumed

    run = tmp_path / "run"
    generate = ["generate", run, "--prompt", "a", "--max-tokens", "2"]
    for words in (generate, ["eval", run], ["export", run, "--out", tmp_path / "out"]):
        ((outcome, is_imported),) = run_ranks(1, imports_mine, words)
        assert (outcome.code, is_imported) == (2, False) and "--import mine" in outcome.stderr
    assert run_ranks(1, imports_mine, [*generate, "--import", "mine"])[0][0].code == 0
    ((outcome, is_imported),) = run_ranks(1, imports_mine, ["report", run, "--out", tmp_path / "report"])
    assert (outcome.code, is_imported) == (0, False), outcome.stderr


def train_from_python(corpus, folder):
    handler = signal.getsignal(signal.SIGINT)
    config = {"data": {"paths": (corpus,)}, "run": {"dir": folder}, "train": {"steps": 3}}
    with pytest.raises(RunError):  # which must leave no process group behind
        attnres_train.train(
            config, *SMALL.split(), f"run.dir={folder}/bad", "optim.lr=1e30", "train.max_skipped_steps=0"
        )
    outcomes = [
        attnres_train.train(config, *SMALL.split(), "train.stop_at=2"),
        attnres_train.train(folder / "config.yaml", "train.stop_at=null"),
    ]
    with pytest.raises(InputError, match=r"train\.steps"):
        attnres_train.train({"train": {"stepz": 3}})
    return outcomes, signal.getsignal(signal.SIGINT) is handler


def test_a_job_runs_from_python(corpus, tmp_path):
    (((first, second), has_its_handler),) = run_ranks(1, train_from_python, corpus, tmp_path)
    assert (first.step, second.step, second.stop_reason, has_its_handler) == (2, 3, None, True)
    assert second.metrics["loss"] == metrics_of(tmp_path)[-1]["loss"]
