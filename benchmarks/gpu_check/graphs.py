"""Training with `cuda_graphs` against the same steps launched from Python, on one rank and on ranks that share the GPU.

A rehearsal takes simulated graphs.
"""

import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check.launch import attnres, metrics_of

SAVED, STEPS = 4, 8
KEYS = (
    f"model.head_dim=128 train.global_batch=8 train.steps={STEPS} optim.warmup_steps=2 log.every=1 eval.every=3 "
    "eval.batches=1 wandb.mode=disabled run.share_gpus=true"
)
# The ranks, the other fast paths, and the keys.
CASES = {
    "one rank": (1, "", "train.recompute=selective optim.qk_clip=0.5"),
    "all fast paths": (1, ",chunked_loss,fused_experts,fused_max_logit,fused_wgrad", "model.vocab_size=32768"),
    "pipeline and replicas": (4, "", "parallel.pp=2 parallel.vpp=2 train.recompute=full model.tie_embeddings=true"),
    "zbv and tensor parallelism": (4, "", "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 optim=adamw"),
}
TOLERANCE = 1e-3  # attention's backward kernels sum in any order


def check(device: torch.device) -> bool:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(CASES) if device.type == "cuda" else 1) as pool:
        folder = Path(name)
        prepared, output = attnres(["prepare", f"{sysconfig.get_path('stdlib')}/[a-c]*.py", "--out", f"{folder}/text"])
        print(output, end="")
        return prepared and all(list(pool.map(lambda case: _check_case(case, folder, device), CASES)))
