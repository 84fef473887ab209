"""A bf16 run goes on from a checkpoint that was saved in the background, and `attnres eval` scores its end."""

import json
import shutil
import sysconfig
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import metrics_of, output_of

SAVED, STEPS = 5, 10
KEYS = (
    f"model.head_dim=128 train.global_batch=4 train.steps={STEPS} checkpoint.every={SAVED} log.every=1 eval.batches=1 "
    "optim.warmup_steps=2 wandb.mode=disabled"
)
LAST_STEP_TOLERANCE = 1e-3  # attention's backward kernels sum in any order
EVAL_TOLERANCE = 1e-4  # the compiler may fuse other chains without a backward pass


def check(device: torch.device) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder, length = Path(name), 2048 if device.type == "cuda" else 32
        unbroken, resumed = folder / "unbroken", folder / "resumed"
        train = f"train {KEYS} train.seq_len={length} run.device={device.type} data.paths=[{folder}/text]"
        output_of(f"prepare {sysconfig.get_path('stdlib')}/[a-c]*.py --out {folder}/text")
        output_of(f"{train} run.dir={unbroken}")
        shutil.copytree(unbroken, resumed, ignore=shutil.ignore_patterns(f"step_{STEPS:08}"))
        output_of(f"{train} run.dir={resumed}")
        scored = json.loads(output_of(f"eval {unbroken} --device={device.type} --json").splitlines()[-1])
        first, second = metrics_of(unbroken), metrics_of(resumed)

    # Rows hold times, so only those that were kept are equal.
    went_on = first[:SAVED] == second[:SAVED] and first[SAVED] != second[SAVED]
    print(f"Went on from step {SAVED}: {'ok' if went_on else 'FAILED'}")
    verdicts = [
        is_close("The next step's loss", second[SAVED]["loss"], first[SAVED]["loss"], 0),
        is_close("The last validation loss", second[-1]["val_loss"], first[-1]["val_loss"], LAST_STEP_TOLERANCE),
        is_close("attnres eval", scored["loss"], first[-1]["val_loss"], EVAL_TOLERANCE),
    ]
    return went_on and all(verdicts)


def is_close(name: str, found: float, expected: float, tolerance: float) -> bool:
    error = abs(found / expected - 1)
    print(f"{name}: off by {error:.1e}, at most {tolerance:g}: {'ok' if error <= tolerance else 'FAILED'}")
    return error <= tolerance
