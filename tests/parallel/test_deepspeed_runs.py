"""The commands with `parallel.engine=deepspeed`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from attnres_parallel.params.sharding import Shard
from attnres_train.checkpoint.storage import read_shards
from attnres_train.checkpoint.trained import Trained
from attnres_train.commands.main import main
from attnres_train.verify.compare import GRADIENT_TOLERANCE, UPDATE_TOLERANCE
from ranks import reserved_ports, run_command, run_ranks, torchrun, wait_until
from small import SMALL, assert_close, metrics_of, status_of
from trained_run import outcomes_of

RUN = "model.layers=2 model.moe.experts=4 train.global_batch=6 train.steps=4 eval.every=2 eval.batches=1"
ZERO = "parallel.engine=deepspeed parallel.zero"


def saved_state(run):
    trained = Trained.at(str(run))
    state = {chunk.name: torch.empty(chunk.full_shape) for chunk in trained.manifest.chunks}
    shards = [Shard(name, tuple(whole.shape), (0,) * whole.dim(), whole) for name, whole in state.items()]
    read_shards(trained.path, trained.manifest.chunks, shards)
    return state


def figures_of(run, names=("step", "tokens", "lr", "loss", "grad_norm", "val_loss", "expert_load_max")):
    return [{name: row.get(name) for name in names} for row in metrics_of(run)]


def assert_resumes_exactly(train, tmp_path, keys):
    keys = f"{RUN} train.steps=3 train.global_batch=4 train.micro_batch=2 diagnostics.every=2 {keys}"
    train(2, f"-m {keys} train.stop_at=2,3")
    resumed, unbroken = sorted((tmp_path / "run").iterdir())
    assert "after step 2" in train(2, keys, resumed).stdout
    assert figures_of(resumed) == figures_of(unbroken)
    assert_close(saved_state(resumed), saved_state(unbroken), 0)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path):
    assert_resumes_exactly(train, tmp_path, f"{ZERO}=3 parallel.offload=all train.dtype=bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["1 train.dtype=bfloat16", "2", "2 parallel.offload=optimizer train.dtype=bfloat16"])
def test_the_other_stages_resume_exactly(train, tmp_path, keys):
    assert_resumes_exactly(train, tmp_path, f"{ZERO}={keys}")


def without_deepspeed(version=None):
    def find(name, original=metadata.version):
        if name == "deepspeed" and version is None:
            raise metadata.PackageNotFoundError(name)
        return version if name == "deepspeed" else original(name)

    sys.modules["deepspeed"], metadata.version = None, find


def outcomes_without_deepspeed(*each):
    without_deepspeed()
    return outcomes_of(each)


@pytest.mark.parametrize("stages", [[3], pytest.param([1, 3, 2], marks=pytest.mark.slow)])
def test_a_run_moves_between_engines_and_its_checkpoints_need_no_deepspeed(train, tmp_path, stages):
    # With AdamW: over several steps Muon magnifies the rounding in momentum of low rank, in any layout.
    keys, run = (
        f"{RUN} optim=adamw diagnostics.every=1 train.micro_batch=2 train.steps={len(stages) + 2}",
        tmp_path / "run",
    )
    train(1, keys, "default")
    train(1, f"{keys} train.stop_at=1")
    for step, stage in enumerate(stages, 2):
        world = 2 if stage == 1 else 3
        outcome = train(world, f"{keys} {ZERO}={stage} train.stop_at={step} train.micro_batch={6 // world}")
        assert f"DeepSpeed ZeRO stage {stage}" in outcome.stdout
    shutil.copytree(run, zero := tmp_path / "zero")
    train(1, keys, before=without_deepspeed)

    names = ("step", "tokens", "lr", "loss", "grad_norm", "depth_entropy", "balance_loss")
    for found, wanted in zip(figures_of(run, names), figures_of(tmp_path / "default", names), strict=True):
        assert found == pytest.approx(wanted, GRADIENT_TOLERANCE)
    assert_close(saved_state(run), saved_state(tmp_path / "default"), UPDATE_TOLERANCE)
    depth = [(folder / "diagnostics.jsonl").read_text().splitlines()[1] for folder in (run, tmp_path / "default")]
    found, wanted = (json.loads(row)["gradient_norm"] for row in depth)
    assert found == pytest.approx(wanted, GRADIENT_TOLERANCE)

    assert any(chunk.start[1:] > [0] for chunk in Trained.at(str(zero)).manifest.chunks)  # cut inside a row
    generate = ["generate", zero, "--prompt", "def", "--max-tokens", 3]
    words = [["eval", zero, "--json"], generate, ["export", zero, "--out", tmp_path / "hf"]]
    (outcomes,) = run_ranks(1, outcomes_without_deepspeed, *words)
    assert [outcome.code for outcome in outcomes] == [0, 0, 0], outcomes
    assert json.loads(outcomes[0].stdout)["loss"] == pytest.approx(metrics_of(zero)[-1]["val_loss"], 1e-6)
    exported = [tensor for file in (tmp_path / "hf").glob("*.safetensors") for tensor in load_file(file).values()]
    assert any(torch.equal(tensor, saved_state(zero)["weight/layers.0.mlp.down"]) for tensor in exported)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        *((f"{ZERO}=2 parallel.{key}", f"parallel.{key}") for key in ("tp=2", "pp=2", "ep=2", "vpp=2", "schedule=zbv")),
        (f"{ZERO}=0", "parallel.zero=0 must be 1, 2 or 3"),
        (f"{ZERO}=2 parallel.offload=all", "parallel.zero=3"),
        (f"{ZERO}=2 model.backend=te", "model.backend=te does not work"),
        ("parallel.zero=3", "parallel.zero=3 is DeepSpeed's"),
        ("parallel.offload=optimizer", "parallel.offload=optimizer is DeepSpeed's"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(train_words, capsys, keys, named):
    assert main(train_words(keys)) == 2
    assert named in capsys.readouterr().err


def test_plan_gives_no_estimates_of_another_engine(capsys):
    assert main(["plan", "--world", "2", "parallel.engine=deepspeed"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "no estimates for parallel.engine=deepspeed" in printed.err) == ("", True)


@pytest.mark.parametrize(
    ("version", "said"), [(None, "not installed"), ("0.20.2", "not 0.20.2"), ("0.20.10+cu", "does not load")]
)
def test_a_package_that_cannot_run_is_an_error(train, tmp_path, version, said):
    assert said in train(1, f"{ZERO}=2", code=2, before=partial(without_deepspeed, version)).stderr
    assert not (tmp_path / "run").exists()


def keep_the_mean():
    from attnres_parallel.deepspeed import partitions

    sums = partitions._stage_3_gradients
    partitions._stage_3_gradients = lambda *arguments: sums(*arguments).div_(2)


@pytest.mark.slow
def test_verify_checks_this_engine():
    words = ["verify", *f"{SMALL} {ZERO}=3 parallel.offload=all".split()]
    assert "equals one process" in torchrun(2, *words).stdout
    outcome, _ = run_command(2, *words, before=keep_the_mean)
    assert (outcome.code, "in its gradients" in outcome.stderr) == (1, True)


@pytest.mark.slow
def test_a_lone_process_needs_no_launcher(train_words, tmp_path):
    command = [sys.executable, "-m", "attnres_train", *train_words(f"{RUN} {ZERO}=3 -m run.seed=0,1")]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert "WARNING" not in outcome.stdout
    assert [status_of(run)["state"] for run in (tmp_path / "run").iterdir()] == ["finished"] * 2


@pytest.fixture
def ports():
    with reserved_ports(2) as reserved:
        yield reserved


@pytest.mark.slow
def test_its_own_launcher_is_preempted_and_resumes(train_words, tmp_path, ports):
    def command(keys):
        address = ["--master_addr=127.0.0.1", f"--master_port={ports.pop()}"]
        launcher = [Path(sys.executable).with_name("deepspeed"), f"--hostfile={tmp_path / 'none'}", "--num_gpus=2"]
        return [
            *launcher,
            *address,
            "--module",
            "attnres_train",
            *train_words(f"{RUN} {ZERO}=3 train.steps=1e5 {keys}"),
        ]

    run = tmp_path / "run"
    with subprocess.Popen(command(""), start_new_session=True) as job:
        try:
            wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, 150)
            os.killpg(job.pid, signal.SIGTERM)  # to every process, as a scheduler does
            wait_until(lambda: status_of(run)["state"] != "running")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    stopped = status_of(run)
    assert (stopped["state"], stopped["reason"]) == ("stopped", "SIGTERM")

    outcome = subprocess.run(
        command(f"train.stop_at={stopped['step'] + 2}"), capture_output=True, text=True, timeout=150
    )
    assert (outcome.returncode, "2 rank(s)" in outcome.stdout) == (0, True), outcome
    assert [row["step"] for row in metrics_of(run)] == list(range(1, stopped["step"] + 3))
