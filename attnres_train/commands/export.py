"""Write a trained model for transformers or a serving engine.

The folder has the weights, the tokenizer and the chat template, in the form
that the engine loads. The residual scheme must be prenorm, block or full.

examples:
  attnres export runs/first --out models/first
  attnres export runs/first --for vllm --dtype bfloat16 --out models/served

In the manual: docs/serving.md
"""

import argparse
import os
import signal
import sys
from os.path import expanduser
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_train.commands.model_flags import add_import_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run.dir, a checkpoint, or a Hugging Face folder or name")
    parser.add_argument(
        "--for",
        dest="engine",
        choices=["transformers", "vllm", "sglang", "mlx", "llama.cpp"],
        default="transformers",
        help="the engine that will load it (default: transformers)",
    )
    add_import_argument(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "q8_0"],
        default="float32",
        help="float32 (the default) keeps every bit; bfloat16 is half the size; q8_0 is 8 bits, for llama.cpp",
    )
    parser.add_argument("--tokenizer", metavar="NAME_OR_PATH", help="default: the one that prepared the training data")


def run(args: argparse.Namespace) -> None:
    require(args.out, "--out is empty. Give a new folder.")
    require(
        args.dtype != "q8_0" or args.engine == "llama.cpp",
        f"--dtype q8_0 is a format of llama.cpp. For {args.engine}, export bfloat16 and use its own quantizer.",
    )
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        print(f"rank {os.environ['RANK']}: only rank 0 exports", file=sys.stderr)
        return

    from attnres_train.huggingface.opened import open_model
    from attnres_train.monitor.console import start_logging
    from attnres_train.serving.export import export

    start_logging(0, sys.stderr)
    # A scheduler's SIGTERM should remove the unfinished folder, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trained = open_model(args.run)
    advice = export(trained, Path(expanduser(args.out)), args.engine, args.dtype, args.tokenizer)
    print(f"Exported {trained.path} to {args.out} in {args.dtype}.\n{advice}")
