"""`attnres verify` on four NCCL ranks that share the GPU. That shows order and results, and nothing of speed."""

from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.gpu_check.launch import attnres

LAYOUTS = [
    "parallel.pp=4 parallel.vpp=2",
    "parallel.pp=2 parallel.schedule=1f1b model.tie_embeddings=true optim=adamw",
    "parallel.pp=2 parallel.vpp=2 parallel.tp=2 parallel.block_cache=false train.recompute=selective",
    "parallel.pp=2 parallel.schedule=zbv parallel.ep=2 train.recompute=full",
    "parallel.pp=4 parallel.schedule=zbv model.tie_embeddings=true",
    "parallel.tp=2 parallel.cp=2 parallel.ep=4 model.attention=[gqa,kda,mla] data.separate_documents=true",
]


def check(device: torch.device) -> bool:
    return verify_all(LAYOUTS, device)


def verify_all(layouts: list[str], device: torch.device, module: str = "attnres_train") -> bool:
    def verify(layout: str) -> bool:
        common = f"model.layers=5 residual.block_size=3 run.device={device.type} run.share_gpus=true"
        passed, output = attnres(["verify", *common.split(), *layout.split()], ranks=4, module=module)
        shown = [line for line in output.splitlines() if "within" in line or not passed]
        print(f"{layout}: {'ok' if passed else 'FAILED'}", *(f"  {line}" for line in shown[-60:]), sep="\n", flush=True)
        return passed

    # Most of a job's time goes to imports and compilation, on cores that a GPU machine has to spare.
    with ThreadPoolExecutor(3 if device.type == "cuda" else 1) as pool:
        return all(list(pool.map(verify, layouts)))
