"""DeepSpeed beside the default engine: `attnres verify` at each stage, then bf16 runs, resumed if they offload."""

import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import attnres, metrics_of

ZERO = "parallel.engine=deepspeed parallel.zero"
VERIFIED = [
    f"{ZERO}=1 optim=adamw",
    f"{ZERO}=2 parallel.offload=optimizer",
    f"{ZERO}=3 parallel.offload=all train.recompute=full model.tie_embeddings=true",
]
# Many weights and few tokens, so that the weights decide the memory.
MODEL = (
    "model.layers=8 model.hidden=1024 model.heads=8 model.head_dim=128 model.moe.experts=16 "
    "model.moe.expert_hidden=512 train.seq_len=512"
)
TRAINED = {
    "default": "",
    "stage 1": f"{ZERO}=1",
    "stage 2": f"{ZERO}=2",
    "stage 3": f"{ZERO}=3",
    "stage 2, optimizer offloaded": f"{ZERO}=2 parallel.offload=optimizer",
    "stage 3, all offloaded": f"{ZERO}=3 parallel.offload=all",
}
STEPS = 8
FIRST_STEP_TOLERANCE = 1e-3  # the same kernels on the same weights: only the order of sums differs
LAST_STEP_TOLERANCE = 2e-2  # by then bf16 has rounded some weights the other way

Rows = list[dict[str, float]]


def check(device: torch.device) -> bool:
    on_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(4 if on_gpu else 1) as pool:
        folder = Path(name)
        if not _run(f"prepare {sysconfig.get_path('stdlib')}/[a-c]*.py --out {folder}/text", ranks=1):
            return False
        trained = {name: pool.submit(_train, folder, name, device) for name in TRAINED}
        verified = [
            pool.submit(_run, f"verify {keys} run.device={device.type} run.share_gpus=true") for keys in VERIFIED
        ]
        runs, passed = {name: job.result() for name, job in trained.items()}, True
        for keys, job in zip(VERIFIED, verified, strict=True):
            print(f"verify {keys}: {'ok' if job.result() else 'FAILED'}")
            passed &= job.result()
    if not all(runs.values()):
        return False

    default = runs.pop("default")
    for name, rows in runs.items():
        first = max(abs(rows[0][key] / default[0][key] - 1) for key in ("loss", "grad_norm"))
        last = abs(rows[-1]["val_loss"] / default[-1]["val_loss"] - 1)
        memory = rows[-1]["memory_gib"] / default[-1]["memory_gib"]
        print(
            f"{name}: off the default engine by {first:.1e} at the first step (within {FIRST_STEP_TOLERANCE:g}) and "
            f"{last:.1e} at the last (within {LAST_STEP_TOLERANCE:g}), in {memory:.0%} of its memory"
        )
        passed &= first <= FIRST_STEP_TOLERANCE and last <= LAST_STEP_TOLERANCE
        passed &= memory < 1 or not (on_gpu and "offloaded" in name)
    return passed


def _train(folder: Path, name: str, device: torch.device) -> Rows:
    """No rows if it failed. Runs with offload stop half way, and resume."""
    run = folder / name.replace(",", "").replace(" ", "-")
    words = (
        f"train {MODEL if device.type == 'cuda' else 'model.layers=2 train.seq_len=32'} {TRAINED[name]} "
        f"train.dtype=bfloat16 train.steps={STEPS} train.global_batch=8 optim.warmup_steps=2 log.every=1 "
        f"eval.batches=1 wandb.mode=disabled run.device={device.type} run.share_gpus=true "
        f"data.paths=[{folder}/text] run.dir={run}"
    )
    stops = [STEPS // 2, STEPS] if "offloaded" in name else [STEPS]
    if not all(_run(f"{words} train.stop_at={stop}") for stop in stops):
        return []
    return metrics_of(run)


def _run(words: str, ranks: int = 2) -> bool:
    passed, output = attnres(words.split(), ranks, seconds=240)
    if not passed:
        print(f"{words}: FAILED\n{output[-6000:]}", flush=True)
    return passed
