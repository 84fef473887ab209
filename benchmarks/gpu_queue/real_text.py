"""The jobs that run `attnres train` on real text."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.launch import metrics_of
from benchmarks.gpu_check.resume import LAST_STEP_TOLERANCE, is_close
from benchmarks.gpu_queue.job import Context, Figures
from benchmarks.residuals.experiment import SETTINGS
from benchmarks.speed.whole_step import MODELS, REHEARSAL, with_fast_paths

LOSS_TO_REACH = 4.0  # nats a byte. A model that knew only that the text is bytes would have 5.5
_STEPS = 40
_REHEARSED_STEPS = 12
_RESUMED_STEPS = 4  # enough to capture a graph again, and to replay it
# Untuned. The proportions are those of benchmarks.residuals, with 33M tokens a run.
_PAIRED = (
    "model.head_dim=64 model.moe.experts=16 optim.lr=0.004 train.steps=1000 train.seq_len=512 train.micro_batch=64 "
    "train.global_batch=64 eval.every=250 eval.batches=16 diagnostics.every=1000 checkpoint.every=250"
)
_PAIRED_REHEARSAL = "model.layers=1 train.steps=2 train.seq_len=16 train.micro_batch=1 train.global_batch=1"


def train_and_resume(context: Context, *fast_paths: str) -> Iterator[tuple[str, Any]]:
    """At `throughput`'s shape. The job is killed after its last step, and goes on from a few steps before."""
    steps = _REHEARSED_STEPS if context.is_rehearsal else _STEPS
    saved = steps - _RESUMED_STEPS
    keys = (
        f"{MODELS['436m-gqa']} {with_fast_paths(torch.device(context.device), *fast_paths)} train.steps={steps} "
        f"checkpoint.every={saved} optim.warmup_steps={steps // 4} train.spike_sigmas=null log.every=1 eval.batches=1 "
        f"{f'{REHEARSAL} model.vocab_size=264 optim.lr=0.03' if context.is_rehearsal else ''}"
    )
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        command = _train_command(context, run, keys.split())
        unbroken = _train_until_last_step(command, run, steps, saved)
        yield "losses", [row["loss"] for row in unbroken]
        yield "val_loss", unbroken[-1]["val_loss"]
        yield "memory_gib", round(unbroken[-1]["memory_gib"], 2)
        yield "seconds_a_step_beside_other_jobs", round(_seconds_a_step(unbroken), 3)
        resumed = _train_until_last_step(command, run, steps, saved)
        yield "resumed_losses", [row["loss"] for row in resumed]

    print(f"Validation loss {unbroken[-1]['val_loss']:.3f}, which must be below {LOSS_TO_REACH}")
    verdicts = [
        unbroken[-1]["val_loss"] < LOSS_TO_REACH,
        resumed[0]["step"] == saved + 1,
        is_close("The next step's loss", resumed[0]["loss"], unbroken[saved]["loss"], 0),
        is_close("The last validation loss", resumed[-1]["val_loss"], unbroken[-1]["val_loss"], LAST_STEP_TOLERANCE),
    ]
    yield "passed", all(verdicts)


def paired_run(context: Context, width: int, overrides: str) -> Figures:
    """Runs of one width and seed have the same initial weights and samples. One that was cut off resumes."""
    sizes = f"model.hidden={width} model.heads={width // 64} model.mlp_hidden={width * 9 // 4}"
    keys = f"{_PAIRED} {sizes} model.moe.expert_hidden={width * 3 // 4} {overrides}"
    if context.is_rehearsal:
        keys += f" {_PAIRED_REHEARSAL}"
    run = context.folder / "run"
    subprocess.run(_train_command(context, run, ["--config-name", str(SETTINGS), *keys.split()]), check=True)
    rows = metrics_of(run)
    curve = {row["step"]: row["val_loss"] for row in rows if "val_loss" in row}
    return {"overrides": keys, "tokens": rows[-1]["tokens"], "val_loss": rows[-1]["val_loss"], "val_losses": curve}


def _train_command(context: Context, run: Path, words: Sequence[str]) -> list[str]:
    data = [f"data.paths=[{context.text / 'train'}]", f"data.val_paths=[{context.text / 'validation'}]"]
    place = [f"run.dir={run}", f"run.device={torch.device(context.device).type}", "wandb.mode=disabled"]
    return [sys.executable, "-m", "attnres_train", "train", *words, *data, *place]


def _train_until_last_step(command: Sequence[str], run: Path, steps: int, saved: int) -> list[dict[str, float]]:
    """Returns the rows of this start. The last save is not waited for: it is 20 GB, and nothing reads it."""
    metrics = run / "metrics.jsonl"
    checkpoints = run / "checkpoints"
    metrics.unlink(missing_ok=True)

    def is_done() -> bool:
        text = metrics.read_text() if metrics.exists() else ""
        return text.endswith("\n") and f'"step": {steps},' in text and (checkpoints / f"step_{saved:08}").exists()

    with subprocess.Popen(command) as process:
        while process.poll() is None and not is_done():
            time.sleep(0.2)
        process.kill()
    if not is_done():
        raise RuntimeError(f"attnres train ended with {process.returncode} before step {steps}")
    for later in checkpoints.glob(f"step_{steps:08}*"):
        shutil.rmtree(later)
    return metrics_of(run)


def _seconds_a_step(rows: Sequence[dict[str, float]]) -> float:
    return statistics.median(after["seconds"] - before["seconds"] for before, after in pairwise(rows))
