"""Measures one row of CONTRIBUTING.md on one GPU, and writes it as JSON: python -m benchmarks.speed ROW

`throughput --device cpu` measures a smaller model on the CPU.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.runtime.errors import InputError
from benchmarks.record import write_record
from benchmarks.speed import rows, tiles
from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.cpu_throughput import ARMS, CpuThroughput
from benchmarks.speed.peers import PEERS

ROWS: dict[str, Callable[[Arms], Iterator[tuple[str, Any]]]] = {
    "residual": rows.residual,
    "residual-sizes": rows.residual_sizes,
    "overhead-48b": rows.overhead_48b,
    "overhead-436m": rows.overhead_436m,
    "throughput": rows.throughput,
    "idle": rows.idle,
    "tiles": tiles.tiles,
}
_CPU_FLAGS = ("arms", "set", "dtype", "threads", "rounds")


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.device == "cpu":
        if args.row != "throughput" or args.rehearse:
            parser.error("--device cpu is for the row throughput, without --rehearse")
        try:
            return _on_cpu(args)
        except InputError as error:
            parser.error(str(error))
    if given := [name for name in _CPU_FLAGS if getattr(args, name) != parser.get_default(name)]:
        parser.error(f"--{given[0]} needs --device cpu")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each of its starts
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep the tiles that won a crowded warm-up
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Pass --rehearse, or run benchmarks.counts")

    arms = Arms(torch.device("cpu" if args.rehearse else "cuda:0"), 60 * args.minutes)
    _record(args.row, ROWS[args.row](arms), arms.device, args)
    return int(arms.one_of_ours_failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/ROW.json, or throughput-cpu.json)")
    parser.add_argument("--minutes", type=float, default=8.5, help="on a GPU, arms that end later are left out")
    parser.add_argument("--rehearse", action="store_true", help="run tiny versions on the CPU, to test this script")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    cpu = parser.add_argument_group("with --device cpu")
    cpu.add_argument(
        "--arms",
        nargs="+",
        default=ARMS,
        metavar="ARM",
        help=f"of {', '.join(ARMS)}. Ours may have keys of their own: 'block train.compile=false'",
    )
    cpu.add_argument("--set", nargs="+", default=(), metavar="KEY=VALUE", help="for every arm, such as another shape")
    cpu.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    cpu.add_argument("--threads", type=int, default=1, help="for each arm (1)")
    cpu.add_argument("--rounds", type=int, default=10, help="in each of which every arm takes a step (10)")
    return parser


def _on_cpu(args: argparse.Namespace) -> int:
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    comparison = CpuThroughput(args.arms, args.set, args.dtype, args.threads, args.rounds)
    results = _record("throughput-cpu", comparison.results(), torch.device("cpu"), args)
    return int(any("error" in results[arm] for arm in args.arms if arm not in PEERS))


def _record(name: str, row: Iterator[tuple[str, Any]], device: torch.device, args: argparse.Namespace) -> Result:
    results: Result = {"rehearsal": args.rehearse}
    for key, result in row:
        results[key] = result
        print(f"{key}: {result}", flush=True)
        path = write_record(name, results, device, args.out)
    print(f"Wrote {path}")
    return results


if __name__ == "__main__":
    sys.exit(main())
