"""The main job in bf16 on real text: Block AttnRes on the fused kernels, beside its PreNorm twin."""

import json
import statistics
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import attnres, metrics_of

MODEL = (
    "model.layers=12 model.hidden=1024 model.heads=8 model.kv_heads=2 model.head_dim=128 model.mlp_hidden=4096 "
    "model.moe.experts=16 model.moe.top_k=4 model.moe.expert_hidden=512 residual.block_size=4 "
    "train.seq_len=2048 train.micro_batch=8 train.global_batch=16 optim.lr=1e-3"
)
# `verify` works in float32, so these put the bf16 kernels behind each kind of exchange.
SHARED = {
    "quickstart": (2, "experiment=quickstart"),
    "all dimensions": (
        4,
        "experiment=quickstart parallel.schedule=zbv parallel.tp=2 parallel.ep=2 train.micro_batch=8",
    ),
    "context": (2, "run.share_gpus=true parallel.cp=2 train.micro_batch=16 train.recompute=full"),
}
LOSS_TO_REACH = 3.0
MEMORY_TOLERANCE = 0.15


def check(device: torch.device) -> bool:
    on_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        prepared, output = attnres(["prepare", f"{sysconfig.get_path('stdlib')}/*.py", "--out", f"{folder}/text"])
        print(output, end="")
        model = MODEL if on_gpu else ""
        block, prenorm = (
            _train(Path(folder), name, f"{model} residual={name}", device) for name in ("block", "prenorm")
        )
        with ThreadPoolExecutor(len(SHARED) if on_gpu else 1) as pool:
            jobs = [
                pool.submit(_train, Path(folder), name, words, device, ranks) for name, (ranks, words) in SHARED.items()
            ]
    runs = [block, prenorm, *(job.result() for job in jobs)]
    if not (prepared and all(runs)):
        return False

    print(f"Block AttnRes takes {_speed(prenorm) / _speed(block) - 1:+.1%} time a step against PreNorm")
    passed = all(rows[-1]["val_loss"] < LOSS_TO_REACH for rows in runs)
    for name, rows in {"block": block, "prenorm": prenorm}.items() if on_gpu else ():
        output = attnres(["plan", "--world", "1", "--json", *model.split(), f"residual={name}"])[1]
        planned = json.loads(output.splitlines()[-1])["estimated_memory"][0]["total"] / 2**30
        error = planned / rows[-1]["memory_gib"] - 1
        print(f"{name}: plan estimates {planned:.2f} GiB, {error:+.1%} from the measured peak")
        passed &= abs(error) <= MEMORY_TOLERANCE
    return passed


def _train(folder: Path, name: str, overrides: str, device: torch.device, ranks: int = 1) -> list[dict[str, float]]:
    """The rows of metrics; none if the run failed."""
    common = (
        f"train.steps=40 optim.warmup_steps=10 log.every=1 eval.batches=2 wandb.mode=disabled run.device={device.type}"
    )
    paths = [f"data.paths=[{folder}/text]", f"run.dir={folder / name}"]
    passed, output = attnres(["train", *overrides.split(), *common.split(), *paths], ranks)
    if not passed:
        print(f"{name}: FAILED\n{output[-6000:]}", flush=True)
        return []
    rows = metrics_of(folder / name)
    hardware = next(line for line in output.splitlines() if line.startswith("Device"))
    print(
        f"{name}: validation loss {rows[-1]['val_loss']:.3f} (must be below {LOSS_TO_REACH}), "
        f"{_speed(rows):,.0f} tokens/s, {rows[-1]['memory_gib']:.2f} GiB. {hardware}",
        flush=True,
    )
    return rows


def _speed(rows: list[dict[str, float]]) -> float:
    return statistics.median(row["tokens_per_second"] for row in rows[len(rows) // 2 :])
