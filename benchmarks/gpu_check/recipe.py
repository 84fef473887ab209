"""A bf16 run goes through a ramp and three stages, with the further losses, and ends alike if it is stopped."""

import sysconfig
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import metrics_of, output_of
from benchmarks.gpu_check.resume import LAST_STEP_TOLERANCE, is_close

KEYS = (
    "experiment=tiny_full model=tiny model.head_dim=128 model.mtp_layers=1 model.z_loss=1e-4 model.moe.z_loss=1e-3 "
    "train.compile=false log.every=1 eval.batches=1 wandb.mode=disabled"
)
SOURCES = {"web": "[a-b]", "quality": "c", "long": "[d-f]"}  # the first letters of the standard library's files
STOP = 22  # within the last stage but one


def check(device: torch.device) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name, letters in SOURCES.items():
            output_of(f"prepare {sysconfig.get_path('stdlib')}/{letters}*.py --out {folder}/{name}")
        sources = ",".join(f"{name}:{folder}/{name}" for name in SOURCES)
        train = f"train {KEYS} run.device={device.type} data.sources={{{sources}}}"
        output_of(f"{train} run.dir={folder}/unbroken")
        output_of(f"{train} run.dir={folder}/resumed train.stop_at={STOP}")
        output_of(f"{train} run.dir={folder}/resumed")
        unbroken, resumed = (metrics_of(Path(folder, name)) for name in ("unbroken", "resumed"))

    sizes = list(dict.fromkeys((row["train/global_batch"], row["train/seq_len"]) for row in resumed))
    has_learned = len(sizes) == 3 and resumed[-1]["loss"] < resumed[0]["loss"]
    print(f"The loss fell through the batches and lengths {sizes}: {'ok' if has_learned else 'FAILED'}")
    names = ("val_loss", "mtp_loss")
    verdicts = [
        is_close(f"The last {name}", resumed[-1][name], unbroken[-1][name], LAST_STEP_TOLERANCE) for name in names
    ]
    return has_learned and all(verdicts)
