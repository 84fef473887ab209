"""`attnres verify` of each overlap, on four NCCL ranks that share the GPU. It shows nothing of their speed.

`python -m benchmarks.gpu_check.overlap` is the `attnres` command with small buckets, and with two ranks to a node.
"""

import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from attnres_parallel.params import buckets
from attnres_parallel.runtime import groups
from attnres_train.commands import main as cli
from benchmarks.gpu_check.launch import attnres, metrics_of
from benchmarks.gpu_check.layouts import verify_all

LAYOUTS = [
    "",  # buckets under the first and last passes, and Muon's matrices in parts
    "parallel.pp=2 parallel.schedule=zbv",
    "parallel.ep=4",  # on two legs
    "parallel.ep=2 parallel.pp=2 parallel.vpp=2 train.recompute=full",
    "parallel.tp=2 parallel.cp=2",
    "parallel.cp=4 model.heads=2 model.attention=[gqa,kda,mla] data.separate_documents=true optim.qk_clip=1",
    "parallel.pp=4 parallel.vpp=2 residual=full",  # blocks that leave early
]
# `verify` runs in float32, which other kernels serve.
BF16_RUN = (
    "model.layers=3 model.heads=2 model.attention=[gqa,kda,mla] model.qk_norm=false optim.qk_clip=100 "
    "train.fast_paths=[fused_max_logit] train.dtype=bfloat16 train.compile=false train.global_batch=2 "
    "train.micro_batch=1 train.steps=4 optim.warmup_steps=2 log.every=1 eval.batches=1 wandb.mode=disabled "
    "run.share_gpus=true"
)
TOLERANCES = {"loss": 2e-3, "grad_norm": 5e-2}


def check(device: torch.device) -> bool:
    return all([verify_all(LAYOUTS, device, __spec__.name), check_bfloat16(device)])


def check_bfloat16(device: torch.device) -> bool:
    """Four ranks that share two heads and the experts, against one rank."""
    sizes = "model.head_dim=128 train.seq_len=512" if device.type == "cuda" else "model.head_dim=16 train.seq_len=16"
    with tempfile.TemporaryDirectory() as folder:
        attnres(["prepare", f"{sysconfig.get_path('stdlib')}/[a-c]*.py", "--out", f"{folder}/text"])
        for ranks in (1, 4):
            keys = f"{BF16_RUN} {sizes} run.device={device.type} parallel.cp={ranks} parallel.ep={ranks}"
            words = ["train", *keys.split(), f"data.paths=[{folder}/text]", f"run.dir={folder}/{ranks}"]
            trained, output = attnres(words, ranks, 300, __spec__.name)
            if not trained:
                print(f"bf16 on {ranks} rank(s): FAILED\n{output[-6000:]}", flush=True)
                return False
        steps = list(zip(metrics_of(Path(folder, "1")), metrics_of(Path(folder, "4")), strict=True))
    errors = {name: max(abs(spread[name] / alone[name] - 1) for alone, spread in steps) for name in TOLERANCES}
    passed = all(errors[name] <= limit for name, limit in TOLERANCES.items())
    print(f"bf16 on four ranks against one: {errors}, at most {TOLERANCES}: {'ok' if passed else 'FAILED'}", flush=True)
    return passed


if __name__ == "__main__":
    with patch.object(buckets, "FEWEST_ELEMENTS", 1), patch.object(groups, "node_ranks", lambda: 2):
        sys.exit(cli.main())
