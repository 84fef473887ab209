"""Counts the launches, bytes and waits of the speed benchmarks' cases, without a GPU: python -m benchmarks.counts"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from attnres_train.loading import load_config
from benchmarks.counts.counter import Counter
from benchmarks.counts.on_meta import META, whole_step, with_gpu_kernels
from benchmarks.record import write_record
from benchmarks.speed.residual_path import make_step
from benchmarks.speed.rows import MAIN_CASE, OTHER_CASES, OUR_ARMS
from benchmarks.speed.whole_step import MODELS

FAST = "train.fast_paths=[chunked_loss,fused_experts,fused_wgrad,unpadded_read]"
STEPS = {
    "block, fast paths": FAST,
    "block": "",
    "prenorm": "residual=prenorm",
    "block, not compiled": "train.compile=false",
}


def count(step: Callable[[], object], compiled: bool = True) -> dict[str, Any]:
    counter = Counter()
    with counter.counting(compiled):
        step()
    products, others = counter.total(products=True), counter.total(products=False)
    by_bytes = sorted(counter.work.items(), key=lambda item: -item[1].bytes)
    return {
        "launches": products.launches + others.launches,
        "waits": counter.waits,
        "gb": round((products.bytes + others.bytes) / 1e9, 2),
        "gb_outside_products": round(others.bytes / 1e9, 2),
        "launches_and_gb": {name: [work.launches, round(work.bytes / 1e9, 2)] for name, work in by_bytes},
    }


def count_step(overrides: str) -> dict[str, Any]:
    """Of `throughput`'s model."""
    config = load_config(f"{MODELS['436m-gqa']} train.dtype=bfloat16 {overrides}".split())
    return count(whole_step(config), config.train.compiles_on("cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--out", type=Path, help="the JSON file, with each kernel (runs/benchmarks/counts.json)")
    out, results = parser.parse_args().out, {}

    def report(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        print(f"{name}: {', '.join(f'{key} {value}' for key, value in list(result.items())[:-1])}", flush=True)

    with with_gpu_kernels():
        for case in (MAIN_CASE, *OTHER_CASES):
            for arm in ("prenorm", *OUR_ARMS):
                report(f"residual path, {case}, {arm}", count(make_step(arm, case, META)))
        for name, overrides in STEPS.items():
            report(f"step of 436M with GQA, {name}", count_step(overrides))
    print(f"Wrote {write_record('counts', results, torch.device('cpu'), out)}")


if __name__ == "__main__":
    main()
