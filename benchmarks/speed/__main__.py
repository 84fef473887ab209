"""Measures one row of docs/performance.md on one GPU, and writes it as JSON: python -m benchmarks.speed ROW"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.record import write_record
from benchmarks.speed import rows, tiles
from benchmarks.speed.arms import Arms

ROWS: dict[str, Callable[[Arms], Iterator[tuple[str, Any]]]] = {
    "residual": rows.residual,
    "residual-sizes": rows.residual_sizes,
    "overhead-48b": rows.overhead_48b,
    "overhead-436m": rows.overhead_436m,
    "throughput": rows.throughput,
    "idle": rows.idle,
    "tiles": tiles.tiles,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/ROW.json)")
    parser.add_argument("--minutes", type=float, default=8.5, help="arms that have not ended by then are left out")
    parser.add_argument("--rehearse", action="store_true", help="run tiny versions on the CPU, to test this script")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each of its starts
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep the tiles that won a crowded warm-up
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Pass --rehearse, or run benchmarks.counts")

    arms = Arms(torch.device("cpu" if args.rehearse else "cuda:0"), 60 * args.minutes)
    results: dict[str, Any] = {"rehearsal": args.rehearse}
    for name, result in ROWS[args.row](arms):
        results[name] = result
        print(f"{name}: {result}", flush=True)
        path = write_record(args.row, results, arms.device, args.out)
    print(f"Wrote {path}")
    return int(arms.one_of_ours_failed)


if __name__ == "__main__":
    sys.exit(main())
