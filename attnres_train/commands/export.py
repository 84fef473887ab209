"""Write a trained model as a Hugging Face folder.

The folder has the weights and the tokenizer, and transformers loads it without
this package. The residual scheme must be prenorm, block or full.

example:
  attnres export runs/first --out models/first --dtype bfloat16

In the manual: docs/open-models.md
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
    parser.add_argument("run", metavar="RUN", help="a run.dir, whose newest checkpoint is used, or a checkpoint")
    add_import_argument(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="float32 (the default) keeps every bit; bfloat16 is half the size",
    )
    parser.add_argument("--tokenizer", metavar="NAME_OR_PATH", help="default: the one that prepared the training data")


def run(args: argparse.Namespace) -> None:
    require(args.out, "--out is empty. Give a new folder.")
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        print(f"rank {os.environ['RANK']}: only rank 0 exports", file=sys.stderr)
        return

    from attnres_train.checkpoint.trained import Trained
    from attnres_train.huggingface.export import export
    from attnres_train.huggingface.settings import outside_kimi_convention

    # A scheduler's SIGTERM should remove the unfinished folder, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trained = Trained.at(args.run)
    settings = export(trained, Path(expanduser(args.out)), args.dtype, args.tokenizer)
    print(f"Exported {trained.path} to {args.out} in {args.dtype}.")
    if "auto_map" not in settings:
        print(f"transformers loads it with its own {settings['architectures'][0]}.")
        return
    print("transformers loads it with trust_remote_code=True.")
    reason = outside_kimi_convention(trained.config)
    print(f"It is not in Kimi Linear's convention, since {reason}." if reason else "It is in Kimi Linear's convention.")
