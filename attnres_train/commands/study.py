"""Find out whether AttnRes pays for a large run, and at which rates.

Give the configuration of the run that you have in mind. Within --budget, it
trains narrower copies of that model on your data: first to tune each scheme's
rates, and then in paired seeds at several sizes. It ends with a report, a
verdict, and the keys for the large run.

Launch it like `attnres train`. The same command again goes on, and several
jobs with one --out share the runs. It does not touch run.dir.

examples:
  attnres study -cn mine.yaml --out studies/mine --budget 1e19 --check
  torchrun --nproc-per-node 8 -m attnres_train study -cn mine.yaml --out studies/mine --budget 1e19

In the manual: docs/study.md
"""

import argparse
from os.path import expanduser
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from
from attnres_train.files.remote import is_url
from attnres_train.study.agenda import MOST_SEEDS

MOST_SIZES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the runs and the report")
    parser.add_argument("--budget", type=float, required=True, metavar="FLOPS", help="the training FLOPs of all runs")
    parser.add_argument("--sizes", type=int, default=3, metavar="N", help="the sizes on the ladder (default: 3)")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="the paired seeds at each size (default: 3)")
    parser.add_argument(
        "--scheme",
        action="append",
        metavar="NAME",
        help="a residual scheme to set against prenorm; may be repeated (default: the configuration's, or else block)",
    )
    parser.add_argument("--keep-query-rate", action="store_true", help="do not tune the depth queries' rate")
    parser.add_argument("--check", action="store_true", help="print the plan and its cost, and do not train")
    parser.add_argument("--member", type=int, metavar="N", help="what a job array adds. All members do the same")


def run(args: argparse.Namespace) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.training.early_checks import require_data
    from attnres_train.training.stopping import StopRequests

    require(1 <= args.budget <= 1e40, f"--budget {args.budget:g} must be a number of FLOPs, from 1 to 1e40.")
    require(1 <= args.sizes <= MOST_SIZES, f"--sizes {args.sizes} must be from 1 to {MOST_SIZES}.")
    require(2 <= args.seeds <= MOST_SEEDS, f"--seeds {args.seeds} must be from 2 to {MOST_SEEDS}.")
    require(args.out and not is_url(args.out), f"--out {args.out!r} must be a folder that all nodes share.")
    target = config_from(args)
    require(
        not (target.checkpoint.init_from or target.checkpoint.fork_from),
        "A study trains narrower models from scratch. Leave out checkpoint.init_from and checkpoint.fork_from.",
    )
    require(target.optim.lr > 0, "The grid of rates begins at optim.lr, which is 0. Raise it.")
    require(
        target.data.validation or target.data.val_fraction,
        "A study needs validation, but data.val_fraction=0 holds nothing out. Raise it, or give data.val_paths.",
    )
    require_data(target)
    schemes = tuple(dict.fromkeys(name for name in args.scheme or [target.residual.name] if name != "prenorm"))
    stops = StopRequests()  # ahead of the slow imports

    from attnres_train.study.study import Request, Study
    from attnres_train.study.summary import plan_as_text

    try:
        request = Request(args.budget, args.sizes, args.seeds, schemes or ("block",), args.keep_query_rate)
        study = Study(target, request, Path(expanduser(args.out)), world_size())
        if args.check:
            print(plan_as_text(study))
        else:
            from attnres_train.study.job import work_on

            work_on(study, stops)
    finally:
        stops.restore_signals()
