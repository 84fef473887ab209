"""Find the fastest way to run a configuration on these machines.

Launch it like `attnres train`, with the real run's keys and ranks. It times
real steps under other microbatch sizes, recomputation, layouts, compilation,
fast paths, overlap and back ends. A change is kept if it gives the plain
path's losses and gradient norms, and is faster by more than the noise.

--out gets config.yaml, to train with; trials.json; and cluster.json, for
`attnres plan --cluster`. The same command again goes on with the search.
It does not touch run.dir.

example:
  torchrun --nproc-per-node 8 -m attnres_train tune -cn mine.yaml --out tuned
  torchrun --nproc-per-node 8 -m attnres_train train -cn tuned/config.yaml

In the manual: docs/tuning.md
"""

import argparse
import time
from os.path import expanduser
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from
from attnres_train.files.remote import is_url

MOST_MINUTES = 7 * 24 * 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument(
        "--minutes",
        type=float,
        default=20,
        metavar="N",
        help="the time for the search (default: 20). Each stage's first trials run in any case",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="KEY",
        help="a key or section that the search must not change, such as train.compile or parallel; may be repeated",
    )
    parser.add_argument("--fp8", action="store_true", help="also try FP8, which changes the numbers a little")


def run(args: argparse.Namespace) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.schema.recipe import Recipe
    from attnres_train.training.early_checks import require_data
    from attnres_train.training.stopping import StopRequests

    started = time.monotonic()
    require(
        0 < args.minutes <= MOST_MINUTES, f"--minutes {args.minutes:g} must be above 0, and at most {MOST_MINUTES}."
    )
    require(args.out and not is_url(args.out), f"--out {args.out!r} must be a folder on the first node.")
    out = Path(expanduser(args.out))
    config = config_from(args)
    require(
        not out.resolve().is_relative_to(Path(config.run.dir).resolve()),
        f"--out {out} lies in run.dir={config.run.dir}, which tune leaves alone. Choose another folder.",
    )
    Recipe(config).check_layout(world_size())
    require_data(config)
    stops = StopRequests()  # ahead of the slow imports

    from attnres_train.tuning.bench import Clock
    from attnres_train.tuning.job import Options, tune
    from attnres_train.tuning.setting import TUNED_KEYS

    try:
        kept = []
        for name in args.keep:
            keys = [key for key in TUNED_KEYS if name in (key, key.partition(".")[0])]
            require(keys, f"--keep {name} names no key that tune changes. Those are: {', '.join(TUNED_KEYS)}.")
            kept += keys
        tune(config, Options(out, Clock(args.minutes, started), kept, args.fp8), stops)
    finally:
        stops.restore_signals()
