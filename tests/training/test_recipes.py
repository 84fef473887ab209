"""Whole runs with ramps, stages, forks and averages."""

import argparse
import json
import shutil
import signal
import tarfile
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.training.engine import Engine
from faults import at_step, signal_self
from ranks import exit_codes, outcome_of, run_command, run_ranks, started_command
from small import assert_close, last_chunks, metrics_of, status_of
from stored import RELEASE_0_2
from trained_run import commands

QUIET = "model.layers=2 eval.every=0 diagnostics.every=0"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    modules = {"web": textwrap, "quality": argparse, "long": tarfile}
    for name, module in modules.items():
        assert main(["prepare", module.__file__, "--out", str(folder / name), "--workers", "1"]) == 0
    return {name: folder / name for name in modules}


def named(paths):
    return "{" + ",".join(f"{name}:{path}" for name, path in paths.items()) + "}"


def succeed(world, *words):
    outcomes = run_command(world, *words)
    assert [each.code for each in outcomes] == [0] * world, outcomes
    return outcomes[0].stdout


def by_step(run_dir, *names):
    return {row["step"]: tuple(row.get(name) for name in names) for row in metrics_of(run_dir)}


def test_the_tiny_twin_of_the_papers_recipe_goes_through_its_stages_and_a_kill(sources, tmp_path):
    keys = (
        f"experiment=tiny_full data.sources={named(sources)} model.hidden=32 model.layers=2 run.device=cpu "
        "train.micro_batch=4 wandb.mode=disabled log.every=1 eval.batches=1 diagnostics.every=0 parallel.pp=2"
    ).split()
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    assert "Step 27 begins stages.long_context" in succeed(2, "train", *keys, f"run.dir={unbroken}")
    rows = metrics_of(unbroken)
    shapes = [(row["train/global_batch"], row["train/seq_len"]) for row in rows]
    assert shapes == [(4, 32)] * 4 + [(8, 32)] * 22 + [(2, 128)] * 4
    assert rows[-1]["tokens"] == sum(rows[-1][f"data/tokens/{name}"] for name in sources) == 7168
    assert [rows[17][f"data/tokens/{name}"] for name in sources] == [4096, 0, 0]
    assert rows[25]["data/tokens/long"] == 0 < rows[-1]["data/tokens/long"]
    assert rows[25]["data/tokens/web"] == rows[-1]["data/tokens/web"]
    assert rows[17]["lr"] == pytest.approx(3e-4) == pytest.approx(rows[18]["lr"], rel=0.02)

    words = ["train", *keys, f"run.dir={killed}"]
    for step in (19, 28):  # the first of a stage, and within the last
        with started_command(
            2, words, tmp_path, partial(at_step, step, 1, partial(signal_self, signal.SIGKILL))
        ) as job:
            assert exit_codes(job[1:]) == [-signal.SIGKILL]
    assert "after step 26" in succeed(2, *words)
    assert last_chunks(killed, 30) == last_chunks(unbroken, 30)
    assert by_step(killed, "loss", "lr", "tokens") == by_step(unbroken, "loss", "lr", "tokens")
    assert (killed / "checkpoints" / "step_00000018").exists()  # the end of a stage is kept

    stages = json.loads(succeed(1, "plan", "--world", 2, "--json", *keys))["stages"]
    assert [row["name"] for row in stages][-2:] == ["mid_training", "long_context"]
    assert "This layout equals one process." in succeed(2, "verify", *keys)
    assert json.loads(succeed(1, "eval", killed, "--json"))["loss"] == pytest.approx(rows[-1]["val_loss"], rel=1e-5)


def test_a_stage_changes_the_layout_and_the_rotary_scaling_as_a_restart_would(train, tmp_path):
    stage = "stages.a.first_step=4 stages.a.model.rope_base=77 stages.a.train.seq_len=32"
    train(1, f"{QUIET} {stage}", "one")
    train(2, f"{QUIET} {stage} stages.a.parallel.cp=2", "two")
    train(1, f"{QUIET} {stage.replace('77', '1e4')}", "unscaled")
    one, two, unscaled = ([row["loss"] for row in metrics_of(tmp_path / name)] for name in ("one", "two", "unscaled"))
    assert two == pytest.approx(one, rel=1e-5)
    assert unscaled[:3] == one[:3] and unscaled[3] != pytest.approx(one[3], rel=1e-5)


def samples_of(words):
    batches, compute = [], Engine.compute_gradients
    Engine.compute_gradients = lambda engine, batch, *flags: (
        batches.append(batch.tokens) or compute(engine, batch, *flags)
    )
    assert outcome_of(words).code == 0
    return batches


def test_a_ramp_draws_the_same_samples_in_the_same_order(train_words, sources):
    keys = (
        f"{QUIET} data.paths=[] data.sources={named(sources)} train.global_batch=6 train.tokens=480 "
        "data.phases=[{after_tokens:200,weights:{long:1}}]"
    )
    (plain,) = run_ranks(1, samples_of, train_words(keys, "plain"))
    ranks = run_ranks(2, samples_of, train_words(f"{keys} train.start_batch=2 train.ramp_tokens=192"))
    ramped = [torch.cat(step) for step in zip(*ranks, strict=True)]
    assert list(map(len, ramped)) == [2, 2, 2, 4, 4, 6, 6, 6]
    assert torch.equal(torch.cat(ramped)[:30], torch.cat(plain))


def test_a_new_source_leaves_named_validation_sets_alone(train, sources, tmp_path):
    keys = f"model.layers=2 train.steps=1 optim.lr=0 model.moe.bias_rate=0 data.val_sets={{code:{sources['long']}}}"
    for name, names in {"one": ["web"], "two": ["web", "quality"]}.items():
        train(1, f"{keys} data.paths=[] data.sources={named({each: sources[each] for each in names})}", name)
    one, two = (by_step(tmp_path / name, "val_loss", "val_loss/code", "val_set") for name in ("one", "two"))
    assert one == two and None not in one[1]


def test_the_saved_configuration_repeats_a_run_whose_keys_changed_at_restarts(train, tmp_path):
    train(1, f"{QUIET} train.stop_at=2")
    train(1, f"{QUIET} train.stop_at=4 optim.lr=0.01 train.global_batch=2 train.micro_batch=2")
    train(1, f"{QUIET} train.steps=7 optim.lr=0.01 model.moe.balance_weight=0.5")
    saved = tmp_path / "run" / "config.yaml"
    succeed(1, "train", "-cn", saved, f"run.dir={tmp_path / 'again'}")
    assert last_chunks(tmp_path / "again", 7) == last_chunks(tmp_path / "run", 7)

    succeed(1, "train", "-cn", saved, f"run.dir={tmp_path / 'other'}", "optim.lr=0.02", "train.stop_at=1")
    assert metrics_of(tmp_path / "other")[0]["lr"] == 0.01  # half of the new peak: the history is dropped


def test_the_saved_configuration_resumes_without_a_source_that_the_run_has_dropped(train, sources, tmp_path):
    assert main(["prepare", json.__file__, "--out", str(tmp_path / "old" / "text"), "--workers", "1"]) == 0
    train(1, f"{QUIET} data.paths=[{tmp_path}/old/text] train.stop_at=2")
    train(1, f"{QUIET} data.paths=[{sources['web']}] data.allow_changes=true train.stop_at=4")
    shutil.rmtree(tmp_path / "old")
    succeed(1, "train", "-cn", tmp_path / "run" / "config.yaml", "train.stop_at=null")
    assert status_of(tmp_path / "run")["state"] == "finished"


def test_a_source_that_is_listed_twice_is_logged_twice(train, corpus, tmp_path):
    train(1, f"{QUIET} data.paths=[{corpus},{corpus}]")
    last = metrics_of(tmp_path / "run")[-1]
    first, second = last[f"data/tokens/{corpus}"], last[f"data/tokens/{corpus}#2"]
    assert min(first, second) > 0 and first + second == last["tokens"]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_goes_on_as_the_trunk_would_and_leaves_it_untouched(train, tmp_path):
    stable = f"{QUIET} optim.schedule=wsd optim.decay_steps=2"
    train(2, f"{stable} train.steps=99 train.stop_at=5 checkpoint.keep_every=3", "trunk")
    train(2, stable, "planned")
    before = contents_of(tmp_path / "trunk")
    fork = f"{stable} checkpoint.fork_from={tmp_path / 'trunk' / 'checkpoints' / 'step_00000003'}"
    assert "Forking" in train(2, f"{fork} train.stop_at=4").stdout
    assert "Raise train.steps" in train(2, f"{fork} train.steps=3", "short", code=2).stderr
    assert "model.hidden" in train(2, f"{fork} model.hidden=16", "narrow", code=2).stderr
    assert contents_of(tmp_path / "trunk") == before

    shutil.rmtree(tmp_path / "trunk")
    train(2, fork)
    assert last_chunks(tmp_path / "run") == last_chunks(tmp_path / "planned")
    assert list(by_step(tmp_path / "run")) == [4, 5, 6]
    succeed(2, "train", "-cn", tmp_path / "run" / "config.yaml", "checkpoint.fork_from=null", f"run.dir={tmp_path}/all")
    assert last_chunks(tmp_path / "all") == last_chunks(tmp_path / "planned")


def test_the_embedding_has_a_rate_of_its_own(train, tmp_path):
    for name, factor in {"plain": 1, "faster": 3}.items():
        train(1, f"{QUIET} train.steps=1 optim.embedding_lr_multiplier={factor}", name)
    plain, faster = (json.loads((tmp_path / name / "layers.jsonl").read_text()) for name in ("plain", "faster"))
    expected = plain["update_norm"] | {"embedding": 3 * plain["update_norm"]["embedding"]}
    assert faster["update_norm"] == pytest.approx(expected, rel=1e-4)


def exported(origin, out):
    succeed(1, "export", origin, "--out", out, "--dtype", "float32")
    return {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}


def test_an_average_is_the_mean_and_serves_as_a_model(train, tmp_path):
    run, mean = tmp_path / "run", tmp_path / "mean"
    train(2, "model.layers=2 parallel.tp=2 parallel.ep=2 checkpoint.every=2")
    succeed(1, "average", run, "--last", 2, "--out", mean)
    assert [Path(path).name for path in Manifest.read(mean).averaged] == ["step_00000006", "step_00000004"]
    one, other = (exported(run / "checkpoints" / f"step_0000000{step}", tmp_path / str(step)) for step in (4, 6))
    assert_close(exported(mean, tmp_path / "export"), {name: (one[name] + other[name]) / 2 for name in one}, 1e-7)

    loss = json.loads(succeed(1, "eval", mean, "--json"))["loss"]
    train(1, f"model.layers=2 train.steps=1 optim.lr=0 model.moe.bias_rate=0 checkpoint.init_from={mean}", "next")
    assert metrics_of(tmp_path / "next")[0]["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert "no optimizer state" in train(1, f"model.layers=2 checkpoint.fork_from={mean}", "fork", code=2).stderr

    train(1, "model.layers=2 train.steps=1 residual.block_size=2", "unlike")
    refusals = {
        "residual.block_size": [run, tmp_path / "unlike", "--out", tmp_path / "new"],
        "has 3 checkpoint": [run, "--last", 9, "--out", tmp_path / "new"],
        "only one checkpoint": [run, "--out", tmp_path / "new"],
        "is not empty": [run, "--last", 2, "--out", mean],
    }
    for message, words in refusals.items():
        (outcome,) = run_command(1, "average", *words)
        assert outcome.code == 2 and message in outcome.stderr
    assert not (tmp_path / "new").exists()


def test_each_member_of_a_sweep_runs_and_resumes_by_itself(train, tmp_path):
    sweep = f"{QUIET} --multirun run.seed=0,1,2"
    train(1, f"{sweep} train.stop_at=2 --member 1")
    assert "after step 2" in train(1, f"{sweep} --member 1").stdout
    (member,) = (tmp_path / "run").iterdir()
    assert (member.name, status_of(member)["state"]) == ("seed1", "finished")
    assert "from 0 to 2" in train(1, f"{sweep} --member 3", code=2).stderr


def test_eval_tokens_scores_the_same_samples_at_any_batch(train, tmp_path):
    losses = []
    for batch in (2, 6):
        keys = "model.layers=1 train.steps=1 optim.lr=0 diagnostics.every=0 eval.tokens=80"
        train(1, f"{keys} train.global_batch={batch}", str(batch))
        losses.append(metrics_of(tmp_path / str(batch))[-1]["val_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert json.loads(succeed(1, "eval", tmp_path / "6", "--json"))["tokens"] == 80


def test_what_would_have_no_effect_is_named(train, tmp_path):
    keys = f"{QUIET} stages={{a:{{first_step:2,optim:{{lr:0.001}}}},b:{{first_step:99}}}}"
    assert "ends before stages.b begins" in train(1, f"{keys} train.stop_at=3").stdout
    assert "change stages.a.optim.lr" in train(1, f"{keys} train.stop_at=4 optim.lr=0.5", code=2).stderr
    train(1, f"{keys} train.stop_at=4")
    fork = f"{keys} checkpoint.fork_from={tmp_path / 'run'}"
    assert "train.stop_at=null" in train(1, f"{fork} train.stop_at=4", "fork", code=2).stderr
    assert "the learning rate goes from" in train(1, f"{fork} optim.schedule=constant", "fork").stdout


def test_a_stages_layout_may_change_when_a_run_is_repeated(train, tmp_path, caplog):
    keys = f"{QUIET} stages={{a:{{first_step:4,train:{{seq_len:8}}}}}}"
    train(1, f"{keys} train.stop_at=2")
    train(1, f"{keys} train.stop_at=3 optim.lr=0.01")

    def history(*words):
        return load_config([f"run.dir={tmp_path}/new", *words], name=str(tmp_path / "run/config.yaml")).history.earlier

    assert history("+stages.a.parallel.overlap=false", "+stages.a.train.micro_batch=1", "eval.batches=1")
    assert not history("+stages.a.train.seq_len=4") and "`history` is dropped" in caplog.text


def test_a_file_url_holds_checkpoints(train, tmp_path):
    keys = f"{QUIET} checkpoint.dir=file://{tmp_path}/store/a"
    train(1, f"{keys} train.stop_at=2")
    assert "after step 2" in train(1, keys).stdout


def test_only_related_and_neighbouring_checkpoints_are_averaged(train, tmp_path):
    keys = "model.layers=1 eval.every=0 diagnostics.every=0 checkpoint.every=1 checkpoint.keep=2"
    train(1, f"{keys} checkpoint.keep_every=4 train.steps=7", "gap")
    train(1, f"{keys} stages.a.first_step=3 checkpoint.every=0 run.seed=1", "staged")
    train(1, f"{keys} checkpoint.init_from={tmp_path}/gap run.seed=2", "tuned")
    train(1, f"{keys} checkpoint.fork_from={tmp_path}/gap train.steps=8", "fork")
    stored = RELEASE_0_2 / "store"
    cases = {
        "different starts": [tmp_path / "gap", tmp_path / "staged"],
        "is not the save before step 6": [tmp_path / "gap", "--last", 3],
        "an earlier stage than step 6": [tmp_path / "staged", "--last", 2],
        "an earlier stage than step 24": [stored, "--last", 2],
        "tuned/checkpoints/step_00000006, ": [tmp_path / "tuned", tmp_path / "fork"],
        "step_00000020, ": [stored / "step_00000020", stored / "step_00000024"],
    }
    outcomes = commands(*(["average", *words, "--out", tmp_path / str(n)] for n, words in enumerate(cases.values())))
    assert [each.code for each in outcomes] == [2, 2, 2, 2, 0, 0], outcomes
    assert all(text in each.stdout + each.stderr for text, each in zip(cases, outcomes, strict=True))


@pytest.mark.parametrize(
    ("later", "change", "rival"),
    [
        ("stages.a={first_step:2,optim:{lr:1e-3}}", "optim.lr=1e-4", "stages.a.optim.lr=1e-4"),
        ("data.phases=[{first_step:2,weights:[1]}]", "data.weights=[2]", "data.phases=[]"),
    ],
)
def test_a_change_that_a_stage_or_phase_would_override_is_refused(train, later, change, rival):
    keys = f"{QUIET} train.steps=3 {later}"
    train(1, f"{keys} train.stop_at=2")
    assert f"no effect, since {rival.partition('=')[0]} has" in train(1, f"{keys} {change}", code=2).stderr
    assert "after step 2" in train(1, f"{keys} {change} {rival}").stdout
