"""The `train` command as a user meets it."""

import math
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from attnres_parallel.pipeline import runner
from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.data.corpus import Samples
from attnres_train.loading import load_config
from attnres_train.training import engine
from ranks import run_command, run_ranks, torchrun
from small import metrics_of, status_of


def test_torchrun_trains_through_the_pipeline_and_reports(train_words, tmp_path):
    overrides = "parallel.pp=2 parallel.vpp=2 residual.block_size=1 train.steps=42 log.every=10 eval.every=25"
    words = train_words(f"{overrides} optim.lr=0.02 log.peak_tflops=0.1 --local-rank=0")
    outcome = torchrun(2, *words)
    assert outcome.code == 0, outcome.stderr

    rows = metrics_of(tmp_path / "run")
    assert [row["step"] for row in rows] == [1, 10, 20, 25, 30, 40, 42]
    assert [row["step"] for row in rows if "val_loss" in row] == [25, 42]
    assert [row["tokens"] for row in rows] == [64 * row["step"] for row in rows]
    assert rows[0]["loss"] > 5
    assert rows[-1]["val_loss"] < 3.5
    assert 0 < rows[-1]["pipeline_bytes"] < rows[-1]["pipeline_bytes_uncached"]
    assert rows[-1]["mfu"] == pytest.approx(rows[-1]["tflops_per_rank"] / 0.1)
    assert rows[-1]["expert_load_min"] < 1 < rows[-1]["expert_load_max"]
    assert rows[-1]["memory_gib"] > 0
    assert status_of(tmp_path / "run") == {"state": "finished", "step": 42, "reason": None}
    assert load_config(name=str(tmp_path / "run" / "config.yaml")) == load_config(words[1:-1])
    for text in (" left", "tokens/s", f"Validation loss: {rows[-1]['val_loss']:.4f}", "uncached"):
        assert text in outcome.stdout
    assert outcome.stdout.count("Validation loss") == 1


def test_every_zero_is_off(train, tmp_path):
    train(1, "log.every=0 eval.every=0 checkpoint.every=0")
    assert [(row["step"], "val_loss" in row) for row in metrics_of(tmp_path / "run")] == [(1, False), (6, False)]
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step_00000006"]


def test_a_torn_metrics_line_is_dropped_on_resume(train, tmp_path):
    train(1, "train.stop_at=2")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    train(1)
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def be_the_second_of_two_ranks():
    os.environ.update(WORLD_SIZE="2", RANK="1", LOCAL_RANK="1")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.stpes=5", ["train.stpes=5", "train.steps"]),
        ("parallel.pp=3", ["parallel.pp=3", "Launch a multiple of 3"]),
        ("train.global_batch=5", ["train.global_batch=5", "Set it to 6"]),
        ("data.paths=[nowhere/text]", ["data.paths", "nowhere/text.bin", "attnres prepare"]),
        ("data.paths=[]", ["data.paths=[]", "attnres prepare"]),
        ("data.val_fraction=0", ["eval.every=3", "data.val_paths"]),
        ("run.dir=/dev/null/run", ["run.dir=/dev/null/run"]),
        ("--config-name=nothing", ["nothing", "--config-dir"]),
        ("residual=block_multihead residual.kernels=triton", ["residual.kernels=triton", "residual.heads=16"]),
        ("model.vocab_size=100", ["text.bin", "model.vocab_size=100", "257"]),
    ],
)
def test_bad_input_ends_a_rank_before_it_waits_for_another(train_words, tmp_path, override, named):
    """The other rank never starts."""
    (outcome,) = run_command(1, *train_words(override), before=be_the_second_of_two_ranks, timeout=60)
    assert outcome.code == 2
    assert len(outcome.stderr.splitlines()) == 1
    assert all(text in outcome.stderr for text in named), outcome.stderr
    assert not (tmp_path / "run").exists()


def disagree(words, override):
    return main([*words, *([override] if os.environ["RANK"] == "1" else [])])


@pytest.mark.parametrize("override", ["optim.lr=0.5", "parallel.pp=2"])
def test_ranks_that_disagree_all_stop(train_words, tmp_path, override):
    assert run_ranks(2, disagree, train_words(), override) == [2, 2]
    assert not (tmp_path / "run").exists()


def enter_own_folder(parent):
    os.chdir(parent / os.environ["RANK"])


def test_ranks_that_see_different_data_all_stop(train, tmp_path):
    for rank in "01":
        (tmp_path / "text.txt").write_text(f"the copy on node {rank} " * 50)
        assert main(["prepare", str(tmp_path / "text.txt"), "--out", f"{tmp_path}/{rank}/copy", "--workers", "1"]) == 0
    outcome = train(2, "parallel.pp=2 data.paths=[copy]", code=2, before=partial(enter_own_folder, tmp_path))
    assert "copy.bin holds other tokens on rank 1" in outcome.stderr


def run_out_of_memory(words):
    def fail(_):
        raise MemoryError("no room for the weights")

    runner.make_buffers = fail
    with pytest.raises(MemoryError):
        main(words)


def test_a_failure_while_building_is_in_the_status(train, train_words, tmp_path):
    train(1, "train.stop_at=2")
    run_ranks(1, run_out_of_memory, train_words())
    assert status_of(tmp_path / "run") == {
        "state": "failed",
        "step": 2,
        "reason": "rank 0 failed with MemoryError: no room for the weights",
    }


def poison_one_rank(steps):
    norm, calls = engine.squared_gradient_norm, []

    def poisoned(shards, device):
        calls.append(None)
        if len(calls) in steps and dist.get_rank() == 1:
            next(shard for shard in reversed(shards) if shard.pieces).owned_gradients[0] = torch.nan
        return norm(shards, device)

    engine.squared_gradient_norm = poisoned


def test_a_non_finite_gradient_is_skipped_by_all_ranks(train, tmp_path):
    outcome = train(2, "parallel.ep=2 train.steps=4 train.stop_at=2", before=partial(poison_one_rank, {2}))
    assert "Step 2 is skipped" in outcome.stdout
    train(2, "parallel.ep=2 train.steps=4 train.stop_at=1", "clean")
    skipped = Manifest.read(tmp_path / "run" / "checkpoints" / "step_00000002")
    assert skipped.chunks == Manifest.read(tmp_path / "clean" / "checkpoints" / "step_00000001").chunks

    train(2, "parallel.ep=2 train.steps=4")
    rows = metrics_of(tmp_path / "run")
    assert [(row["grad_norm"] is None, row["skipped_steps"]) for row in rows] == [(0, 0), (1, 1), (0, 1), (0, 1)]
    assert math.isfinite(rows[-1]["val_loss"])


def test_a_save_that_a_skipped_step_put_off_is_made_at_the_next_one(train, tmp_path):
    train(2, "checkpoint.keep_every=3 checkpoint.keep=1", before=partial(poison_one_rank, {3}))
    assert sorted(path.name[-1] for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["4", "6"]


def test_a_streak_of_them_ends_the_run_without_another_checkpoint(train, tmp_path):
    overrides = "checkpoint.every=1 checkpoint.keep=1 train.max_skipped_steps=2"
    outcome = train(2, overrides, code=1, before=partial(poison_one_rank, range(3, 7)))
    assert "At step 5 the gradient norm is nan" in outcome.stderr
    assert status_of(tmp_path / "run")["state"] == "failed"
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == [
        "step_00000001",
        "step_00000002",
    ]


def raise_the_loss(steps):
    compute, calls = engine.Engine.compute_gradients, []

    def spiking(*arguments):
        calls.append(result := compute(*arguments))
        return replace(result, loss=result.loss * (3 if len(calls) in steps else 1))

    engine.Engine.compute_gradients = spiking


def test_a_loss_spike_is_skipped_by_its_history_even_after_a_restart(train, tmp_path):
    overrides = "train.steps=30 model.layers=1 train.global_batch=2"
    train(2, f"{overrides} train.stop_at=24")
    outcome = train(2, f"{overrides} train.stop_at=26", before=partial(raise_the_loss, {1}))
    assert "Step 25 is skipped: the loss spikes" in outcome.stdout
    failure = train(2, f"{overrides} train.max_skipped_steps=1", code=1, before=partial(raise_the_loss, {1, 2}))
    assert "data.skip_steps=[[26," in failure.stderr
    train(2, f"{overrides} train.spike_sigmas=null train.stop_at=27", before=partial(raise_the_loss, {1}))
    counts = [(row["step"], row["skipped_steps"]) for row in metrics_of(tmp_path / "run")[-5:]]
    assert counts == [(24, 0), (25, 1), (26, 1), (27, 2), (27, 1)]


def test_each_source_is_validated(train, tmp_path, corpus):
    (tmp_path / "easy.txt").write_text("a" * 5000)
    assert main(["prepare", str(tmp_path / "easy.txt"), "--out", str(tmp_path / "easy"), "--workers", "1"]) == 0
    train(2, f"data.paths=[{corpus},{tmp_path}/easy] data.weights=[1,3] optim.lr=0.03")
    row = metrics_of(tmp_path / "run")[-1]
    assert row["val_loss/easy"] + 1 < row["val_loss"] < row["val_loss/text"]


def test_check_joins_no_job_and_prints_the_folder(train_words, tmp_path):
    outcomes = run_command(2, *train_words("parallel.pp=2 --check"))
    assert [outcome[:2] for outcome in outcomes] == [(0, f"{tmp_path / 'run'}\n")] * 2
    assert [line.partition(":")[0] for line in outcomes[0].stderr.splitlines()] == [
        "Data",
        "Engines",
        "  llama.cpp cannot",
    ]
    assert run_command(1, *train_words("model.vocab_size=100 --check"))[0].code == 2
    assert not (tmp_path / "run").exists()


def spoil_the_sample_of_a_later_step():
    read, calls = Samples.read, []

    def spoiled(self, index):
        calls.append(index)
        if len(calls) == 15:
            raise InputError("text.bin holds id 999")
        return read(self, index)

    Samples.read = spoiled


def test_bad_data_in_the_middle_of_a_run_loses_no_step(train, tmp_path):
    assert "id 999" in train(1, "eval.every=0", code=2, before=spoil_the_sample_of_a_later_step).stderr
    assert "after step 3" in train(1).stdout


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_a_launchers_rank_flag_is_accepted(flag):
    (outcome,) = run_command(1, flag, "train", "train.steps=7", "--cfg", "job", "optim=adamw")
    assert outcome.code == 0
    assert "steps: 7" in outcome.stdout
    assert "name: adamw" in outcome.stdout
