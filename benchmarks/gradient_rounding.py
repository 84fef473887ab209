"""Sets the error of sending gradients in bf16 beside bf16's own: python -m benchmarks.gradient_rounding

One rank computes each node's gradients of a real step in bf16, and the sums are taken as `params/reduction.py` takes
them. So any number of nodes can be measured, on any machine.
"""

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from attnres_train.loading import load_config
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job, join_job
from attnres_train.verify.one_process import gradient_shards
from benchmarks.speed.whole_step import random_batch

# Dense, since one changed choice of an expert would make bf16's own error look larger. A node sums four
# microbatches in float32: the gradient of one would be a bf16 number already.
MODEL = "model.moe.experts=0 train.seq_len=64 train.global_batch=4 train.micro_batch=1 run.device=cpu"
NODES = (2, 16, 128)


def gradients_by_node(job: Job, dtype: str) -> dict[str, Tensor]:
    config = load_config([*MODEL.split(), f"train.dtype={dtype}"])
    engine = Engine(config, *job.begin(config))
    engine.initialise()
    nodes = []
    for seed in range(max(NODES)):
        engine.compute_gradients(random_batch(config, seed))
        nodes.append({shard.name: shard.values.clone() for shard in gradient_shards(engine)})
    return {name: torch.stack([node[name] for node in nodes]) for name in nodes[0]}


def describe(pairs: Iterable[tuple[Tensor, Tensor]]) -> str:
    errors = [float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs if wanted.any()]
    return f"{statistics.median(errors):.1e} (at most {max(errors):.1e})"


def main() -> None:
    with join_job([load_config(MODEL.split())]) as job:
        exact, low = (gradients_by_node(job, dtype) for dtype in ("float32", "bfloat16"))
    print("Each tensor's relative L2 error, as the median over the tensors:")
    for nodes in NODES:
        reference = [values[:nodes].sum(0) for values in exact.values()]
        in_four_bytes = [values[:nodes].sum(0) for values in low.values()]
        in_two_bytes = [values[:nodes].bfloat16().float().sum(0) for values in low.values()]
        print(
            f"{nodes} nodes: bf16's own {describe(zip(in_four_bytes, reference, strict=True))}, "
            f"added {describe(zip(in_two_bytes, in_four_bytes, strict=True))}, "
            f"both {describe(zip(in_two_bytes, reference, strict=True))}"
        )


if __name__ == "__main__":
    main()
