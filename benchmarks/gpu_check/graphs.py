"""Training with `cuda_graphs` against the same steps launched from Python, on one rank and on ranks that share the GPU.

A rehearsal takes simulated graphs.
"""

import shutil
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import attnres, metrics_of

SAVED, STEPS = 4, 8
KEYS = (
    f"model.head_dim=128 train.global_batch=4 train.micro_batch=1 train.steps={STEPS} checkpoint.every={SAVED} "
    "optim.warmup_steps=4 log.every=1 eval.every=3 eval.batches=1 wandb.mode=disabled run.share_gpus=true"
)
REHEARSAL = "model.layers=2 model.moe.experts=2 model.head_dim=16 model.vocab_size=512 train.seq_len=8"
# The ranks, the other fast paths, and the keys. Compiling for every layout would take most of the time.
CASES = {
    "one rank": (1, [], "train.recompute=selective optim.qk_clip=0.5"),
    "every fast path": (
        1,
        ["chunked_loss", "fused_experts", "fused_max_logit", "fused_wgrad", "unpadded_read"],
        "model.vocab_size=32768 optim.qk_clip=0.5",
    ),
    "pipeline and replicas": (
        4,
        [],
        "parallel.pp=2 parallel.vpp=2 train.recompute=full model.tie_embeddings=true train.compile=false",
    ),
    "zbv and tensor parallelism": (
        4,
        [],
        "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 optim=adamw train.compile=false",
    ),
}
TOLERANCE = 1e-3  # attention's backward kernels sum in any order


def check(device: torch.device) -> bool:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(CASES) if device.type == "cuda" else 1) as pool:
        folder = Path(name)
        prepared, output = attnres(["prepare", f"{sysconfig.get_path('stdlib')}/[a-c]*.py", "--out", f"{folder}/text"])
        print(output, end="")
        return prepared and all(list(pool.map(lambda case: _check_case(case, folder, device), CASES)))


def _check_case(case: str, folder: Path, device: torch.device) -> bool:
    ranks, others, keys = CASES[case]
    is_gpu = device.type == "cuda"
    module = "attnres_train" if is_gpu else "benchmarks.gpu_check.simulated_graphs"
    size = "train.seq_len=512" if is_gpu else REHEARSAL
    common = f"train {KEYS} {keys} {size} run.device={device.type} data.paths=[{folder}/text]"
    launched, replayed, resumed = (folder / case.replace(" ", "-") / run for run in ("launched", "replayed", "resumed"))
    for run in (launched, replayed, resumed):
        if run is resumed:
            shutil.copytree(replayed, resumed, ignore=shutil.ignore_patterns(f"step_{STEPS:08}"))
        paths = ",".join(others if run is launched else [*others, "cuda_graphs"])
        trained, output = attnres(f"{common} train.fast_paths=[{paths}] run.dir={run}".split(), ranks, 240, module)
        if not trained:
            print(f"{case}, {run.name}: FAILED\n{output[-6000:]}", flush=True)
            return False

    expected, found, after_resume = (_losses(run) for run in (launched, replayed, resumed))
    error = max(abs(losses[key] / expected[key] - 1) for losses in (found, after_resume) for key in expected)
    # The step after a resume is launched from Python, where the unbroken run replayed it.
    is_equal = after_resume[SAVED + 1, "loss"] == found[SAVED + 1, "loss"]
    passed = error <= TOLERANCE and is_equal
    print(
        f"{case}: losses off by {error:.1e}, at most {TOLERANCE:g}; the loss after a resume is "
        f"{'' if is_equal else 'not '}bit-equal: {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def _losses(run: Path) -> dict[tuple[float, str], float]:
    return {(row["step"], name): row[name] for row in metrics_of(run) for name in ("loss", "val_loss") if name in row}
