"""Checks on one GPU what a CPU cannot: `make gpu-check`, or `make gpu-check PARTS="kernels layouts"`."""

import argparse
import os
import sys
import time
from importlib import import_module

import torch

PARTS = ("kernels", "experts", "layouts", "training")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="run small versions on the CPU, to test this script")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    else:
        parser.error(f"torch {torch.__version__} sees no GPU. Choose another Python with PYTHON=, or pass --rehearse")

    results = {}
    for part in args.parts or PARTS:
        started = time.monotonic()
        print(f"\n== {part}", flush=True)
        passed = import_module(f"benchmarks.gpu_check.{part}").check(torch.device("cpu" if args.rehearse else "cuda"))
        results[f"{part}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s"] = passed
    print("", *results, sep="\n")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
