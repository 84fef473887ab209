"""Train a model, or resume its run.

It reads data from `attnres prepare`, and writes metrics and checkpoints into
run.dir. The same command again resumes from there. Ctrl-C saves and stops.
`--cfg job` shows every key and its value.

examples:
  attnres train model=tiny 'data.paths=[data/corpus]' run.dir=runs/first
  attnres train -cn mine.yaml residual=prenorm run.dir=runs/baseline
  torchrun --nproc-per-node 8 -m attnres_train train -cn mine.yaml parallel.pp=2

In the manual: docs/guide.md, and docs/keys.md for the keys
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from

if TYPE_CHECKING:
    from attnres_train.schema.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the whole configuration instead of training")
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="train every combination of values such as run.seed=0,1,2, skipping finished runs",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="check the keys and data for a job of $WORLD_SIZE ranks (default: 1), "
        "warn if it will not fit, print run.dir, and do not train",
    )


def run(args: argparse.Namespace) -> None:
    from attnres_train.schema.load import load_sweep, to_yaml

    configs = load_sweep(args.overrides, args.config_dir, args.config_name) if args.multirun else [config_from(args)]
    if args.cfg:
        print(*map(to_yaml, configs), sep="---\n", end="")
        return
    for config in configs:
        check_without_torch(config)
    if args.check:
        _check_with_torch(configs)
        print(*(config.run.dir for config in configs), sep="\n")
    else:
        _train(configs, args.multirun)


def _train(configs: list[Config], is_sweep: bool) -> None:
    from attnres_train.training.stopping import StopRequests

    stops = StopRequests()  # ahead of the slow imports

    from attnres_train.training.job import join_job
    from attnres_train.training.sweep import run_sweep
    from attnres_train.training.trainer import open_corpus, start_and_train

    runs = [(config, open_corpus(config)) for config in configs]
    with join_job(configs) as job:
        if is_sweep:
            run_sweep(job, runs, stops)
        else:
            start_and_train(job, *runs[0], stops)
        stops.ignore_further_signals()


def _check_with_torch(configs: list[Config]) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.data.loader import Loader
    from attnres_train.monitor.console import start_logging
    from attnres_train.planning.summary import memory_warning
    from attnres_train.training.device import usable_device
    from attnres_train.training.init_from import check_init_from
    from attnres_train.training.trainer import open_corpus

    start_logging(0, sys.stderr)  # stdout is for run.dir
    corpora = [open_corpus(config) for config in configs]
    for config, corpus in zip(configs, corpora, strict=True):
        check_init_from(config, corpus)
    device = usable_device(configs)
    for config, corpus in zip(configs, corpora, strict=True):
        Loader(corpus.sources, config.data, config.train.global_batch, config.run.seed).announce(config.train.steps)
        if warning := memory_warning(config, world_size(), device):
            print(warning, file=sys.stderr)


def check_without_torch(config: Config) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.data.paths import find_prefixes
    from attnres_train.files.disk import require_writable
    from attnres_train.monitor.run_folder import require_known_format

    config.layout(world_size())
    data = config.data
    require(
        data.paths,
        "data.paths=[] names no data. Run `attnres prepare INPUT --out PREFIX`, and set 'data.paths=[PREFIX]'.",
    )
    require(
        data.val_paths or data.val_fraction or not config.eval.every,
        f"eval.every={config.eval.every}, but data.val_fraction=0 holds nothing out. "
        "Raise it, give data.val_paths, or set eval.every=0.",
    )
    for key, entries in {"data.paths": data.paths, "data.val_paths": data.val_paths}.items():
        for entry in entries:
            find_prefixes(key, entry)
    require_writable(Path(config.run.dir), f"run.dir={config.run.dir}")
    require_known_format(Path(config.run.dir))
