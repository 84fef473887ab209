"""Checks on one GPU what a CPU cannot: `make gpu-check`, or `make gpu-check PARTS="kernels layouts"`."""

import argparse
import os
import sys
import time
import traceback
from importlib import import_module
from importlib.util import find_spec

import torch

DEFAULT_PARTS = ("kernels", "experts", "attention", "layouts", "training", "resume")
# These would not fit into nine minutes with a cold cache.
PARTS = (
    *DEFAULT_PARTS, "generation", "zero", "kda", "fast_paths", "unpadded", "graphs", "fp8", "overlap", "dropin",
    "recipe",
)  # fmt: skip
NEEDED = {
    "megatron": "megatron-core",
    "hydra": "hydra-core",
    "safetensors": "safetensors",
    "triton": "triton",
    "backports": "backports.zstd",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; the first six by default")
    parser.add_argument("--rehearse", action="store_true", help="run small versions on the CPU, to test this script")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    if args.parts != ["kernels"] and (missing := [name for module, name in NEEDED.items() if not find_spec(module)]):
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. Install them, or put them on PYTHONPATH")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each of its starts
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    else:
        parser.error(f"torch {torch.__version__} sees no GPU. Choose another Python with PYTHON=, or pass --rehearse")

    results = {}
    for part in args.parts or DEFAULT_PARTS:
        started = time.monotonic()
        print(f"\n== {part}", flush=True)
        try:
            module = import_module(f"benchmarks.gpu_check.{part}")
            passed = module.check(torch.device("cpu" if args.rehearse else "cuda"))
        except Exception:  # the other parts still have something to say
            traceback.print_exc()
            passed = False
        results[f"{part}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s"] = passed
    print("", *results, sep="\n")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
