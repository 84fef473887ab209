"""bf16 runs on real text: they learn, fit `plan`'s memory, and go on alike after a stop."""

import json
import shutil

import pytest

from gpu.helpers import attnres, slow_on_a_cpu
from small import metrics_of

pytestmark = slow_on_a_cpu

MODEL = (
    "model.layers=12 model.hidden=1024 model.heads=8 model.kv_heads=2 model.head_dim=128 model.mlp_hidden=4096 "
    "model.moe.experts=16 model.moe.top_k=4 model.moe.expert_hidden=512 residual.block_size=4 "
    "train.seq_len=2048 train.micro_batch=8 train.global_batch=16 optim.lr=1e-3"
)
LOSS_TO_REACH = 3.0
LAST_STEP_TOLERANCE = 1e-3  # attention's backward kernels sum in any order


def last_row(words, ranks, device, text, folder):
    steps = "train.steps=40 optim.warmup_steps=10 log.every=1 eval.batches=2 wandb.mode=disabled"
    attnres(f"train {words} {steps} run.device={device} data.paths=[{text}] run.dir={folder}", ranks)
    return metrics_of(folder)[-1]


@pytest.mark.parametrize("residual", ["block", "prenorm"])
def test_each_twin_learns_in_the_planned_memory(device, residual, text, tmp_path):
    keys = f"{MODEL if device == 'cuda' else 'model.layers=2'} residual={residual}"
    row = last_row(keys, 1, device, text, tmp_path)
    assert row["val_loss"] < LOSS_TO_REACH
    plan = json.loads(attnres(f"plan --world 1 --json {keys}").splitlines()[-1])
    planned = plan["estimated_memory"][0]["total"] / 2**30
    assert device == "cpu" or planned == pytest.approx(row["memory_gib"], rel=0.15)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, "experiment=quickstart"),
        (4, "experiment=quickstart parallel.schedule=zbv parallel.tp=2 parallel.ep=2 train.micro_batch=8"),
        (2, "run.share_gpus=true parallel.cp=2 train.micro_batch=16 train.recompute=full"),
    ],
)
def test_shared_ranks_learn(device, ranks, keys, text, tmp_path):
    """`verify` works in float32, so these put the bf16 kernels behind each kind of exchange."""
    assert last_row(keys, ranks, device, text, tmp_path)["val_loss"] < LOSS_TO_REACH


def test_a_resume_from_a_background_save_and_eval(device, run, tmp_path):
    keys = "train.seq_len=2048 train.steps=10 checkpoint.every=5"
    unbroken = run("unbroken", keys)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed", ignore=shutil.ignore_patterns("step_00000010"))
    resumed = run("resumed", keys)
    assert resumed[:5] == unbroken[:5] and resumed[5] != unbroken[5]  # rows hold times, so only kept ones are equal
    assert resumed[5]["loss"] == unbroken[5]["loss"]
    assert resumed[-1]["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], rel=LAST_STEP_TOLERANCE)
    scored = json.loads(attnres(f"eval {tmp_path}/unbroken --device={device} --json").splitlines()[-1])
    # The compiler may fuse other chains without a backward pass.
    assert scored["loss"] == pytest.approx(unbroken[-1]["val_loss"], rel=1e-4)


def test_a_recipe_with_further_losses_ends_alike_if_it_is_stopped(device, text, tmp_path):
    words = (
        "train experiment=tiny_full model=tiny model.head_dim=128 model.mtp_layers=1 model.z_loss=1e-4 "
        "model.moe.z_loss=1e-3 train.compile=false log.every=1 eval.batches=1 wandb.mode=disabled "
        f"run.device={device} data.sources={{web:{text},quality:{text},long:{text}}}"
    )
    for name, stop in [("unbroken", "null"), ("resumed", 22), ("resumed", "null")]:  # within the last stage but one
        attnres(f"{words} run.dir={tmp_path / name} train.stop_at={stop}")
    unbroken, resumed = (metrics_of(tmp_path / name) for name in ("unbroken", "resumed"))
    assert len({(row["train/global_batch"], row["train/seq_len"]) for row in resumed}) == 3
    assert resumed[-1]["loss"] < resumed[0]["loss"]
    for name in ("val_loss", "mtp_loss"):
        assert resumed[-1][name] == pytest.approx(unbroken[-1][name], rel=LAST_STEP_TOLERANCE)
