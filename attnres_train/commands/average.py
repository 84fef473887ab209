"""Average the weights of several checkpoints.

The result is a checkpoint without optimizer state, which eval, generate, export
and checkpoint.init_from take.

examples:
  attnres average runs/first --last 3 --out models/mean
  attnres average runs/first/checkpoints/step_0000{1,2}000 --out models/mean

In the manual: docs/recipes.md
"""

import argparse
import signal
from dataclasses import replace
from os.path import expanduser
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_train.commands.model_flags import add_import_argument, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("origins", nargs="+", metavar="CHECKPOINT", help="checkpoints, or runs whose newest are meant")
    parser.add_argument("--last", type=count, metavar="N", help="take the N newest of each run (default: 1)")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    require(args.out, "--out is empty. Give a new folder.")
    from attnres_train.checkpoint.ancestry import require_neighbours
    from attnres_train.checkpoint.average import write_average
    from attnres_train.checkpoint.places import newest_first
    from attnres_train.checkpoint.trained import Trained

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished folder is removed
    checkpoints = []
    for newest in map(Trained.at, args.origins):
        checkpoints.append(newest)
        if args.last:
            found = newest_first(newest.path.parent)
            earlier = found[found.index(newest.path) + 1 :] if newest.path in found else []
            require(
                len(earlier) >= args.last - 1,
                f"--last {args.last}, but {newest.origin} has {len(earlier) + 1} checkpoint(s). Lower it; "
                "checkpoint.keep says how many a run keeps.",
            )
            checkpoints += [replace(Trained.at(str(path)), origin=newest.origin) for path in earlier[: args.last - 1]]
            require_neighbours(checkpoints[-args.last :])
    paths = [str(checkpoint.path) for checkpoint in checkpoints]
    require(len(set(paths)) == len(paths), f"A checkpoint is named twice among {', '.join(paths)}. Name each once.")
    require(len(paths) > 1, f"{paths[0]} is only one checkpoint. Name more, or give --last N.")
    write_average(checkpoints, Path(expanduser(args.out)))
    print(f"Wrote the mean of {', '.join(paths)} to {args.out}.")
