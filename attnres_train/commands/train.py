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
import math
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from
from attnres_train.files.remote import is_url

if TYPE_CHECKING:
    from attnres_train.schema.config import Config
    from attnres_train.training.stopping import StopRequests
    from attnres_train.training.trainer import Outcome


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
        "--member", type=int, metavar="N", help="with --multirun, take only this run, counted from 0: for job arrays"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="check the keys and data for a job of $WORLD_SIZE ranks (default: 1), "
        "and that each stage fits in memory; print run.dir, and do not train",
    )
    parser.add_argument(
        "--gpu-gib", type=float, metavar="N", help="for --check, one GPU's memory (default: this machine's, or else 80)"
    )


def run(args: argparse.Namespace) -> None:
    from attnres_train.schema.load import load_sweep, to_yaml

    configs = load_sweep(args.overrides, args.config_dir, args.config_name) if args.multirun else [config_from(args)]
    require(args.gpu_gib is None or 0 < args.gpu_gib < math.inf, f"--gpu-gib {args.gpu_gib} must be a number above 0.")
    if args.member is not None:
        require(args.multirun, "--member chooses a run of a sweep. Add --multirun.")
        require(
            0 <= args.member < len(configs),
            f"--member {args.member} must be from 0 to {len(configs) - 1}, for this sweep's {len(configs)} run(s).",
        )
        configs = [configs[args.member]]
    if args.cfg:
        print(*map(to_yaml, configs), sep="---\n", end="")
        return
    for config in configs:
        check_without_torch(config)
    if args.check:
        _check_with_torch(configs, args.gpu_gib)
        print(*(config.run.dir for config in configs), sep="\n")
    else:
        _train(configs, args.multirun)


def _train(configs: list[Config], is_sweep: bool) -> None:
    from attnres_train.training.stopping import StopRequests

    stops = StopRequests()  # ahead of the slow imports

    train_runs(configs, stops, is_sweep, then=stops.ignore_further_signals)


def train_runs(configs: list[Config], stops: StopRequests, is_sweep: bool, then: Callable[[], None]) -> Outcome | None:
    """Calls `then` before the ranks part. A sweep has no single outcome."""
    from attnres_train.evaluation.during_training import TaskScorer
    from attnres_train.training.job import join_job
    from attnres_train.training.sources import checked_against_data
    from attnres_train.training.sweep import run_sweep
    from attnres_train.training.trainer import start_and_train

    configs = [checked_against_data(config, _next_step(config)) for config in configs]
    outcome = None
    with join_job(configs) as job:
        if is_sweep:
            run_sweep(job, configs, stops, TaskScorer(job))
        else:
            outcome = start_and_train(job, configs[0], stops, TaskScorer(job))
        then()
    return outcome


def _check_with_torch(configs: list[Config], gpu_gib: float | None) -> None:
    import torch

    from attnres_train.monitor.console import start_logging
    from attnres_train.planning.memory_check import check_memory
    from attnres_train.schema.recipe import Recipe
    from attnres_train.training.data_checks import check_new_run
    from attnres_train.training.device import usable_device
    from attnres_train.training.init_from import check_init_from
    from attnres_train.training.sources import announce, checked_against_data, open_corpus
    from attnres_train.training.start import check_fork_from

    start_logging(0, sys.stderr)  # stdout is for run.dir
    recipes = [Recipe(checked_against_data(config, _next_step(config))) for config in configs]
    device = usable_device([config for recipe in recipes for config in recipe.configs()])
    is_assumed = not gpu_gib and device.type != "cuda"  # a login node has no GPU
    gpu_bytes = (
        (gpu_gib or 80) * 2**30 if gpu_gib or is_assumed else torch.cuda.get_device_properties(device).total_memory
    )
    for recipe in recipes:
        corpus = open_corpus(recipe.at(_next_step(recipe.config)).config, recipe)
        check_init_from(recipe.config, corpus)
        if not check_fork_from(recipe.config) and _next_step(recipe.config) == 1:
            check_new_run(recipe, corpus)
        announce(recipe, corpus)
        check_memory(recipe, _next_step(recipe.config), gpu_bytes, is_assumed)


def _next_step(config: Config) -> int:
    """As far as the run's folder tells. Stages that are over need not fit this job."""
    from attnres_train.monitor.run_folder import saved_step

    return saved_step(Path(config.run.dir)) + 1


def require_data(config: Config) -> None:
    from attnres_train.data.paths import entries_by_key, find_prefixes

    require(
        config.data.training,
        "data.paths=[] names no data. Run `attnres prepare INPUT --out PREFIX`, and set 'data.paths=[PREFIX]'.",
    )
    for key, entry in entries_by_key(config.data):
        find_prefixes(key, entry)


def check_without_torch(config: Config) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.files.disk import require_writable
    from attnres_train.monitor.run_folder import require_own_folder
    from attnres_train.schema.recipe import Recipe

    recipe = Recipe(config)
    recipe.check_layout(world_size(), config.train.steps if config.checkpoint.fork_from else _next_step(config))
    data = config.data
    require_data(config)
    for keys in (each.eval for each in recipe.configs()):
        require(
            data.validation or data.val_fraction or not keys.every,
            f"eval.every={keys.every}, but data.val_fraction=0 holds nothing out. "
            "Raise it, give data.val_paths, or set eval.every=0.",
        )
        require(
            not keys.tasks or find_spec("lm_eval"), "eval.tasks needs lm-evaluation-harness. Install the eval extra."
        )
    require(
        not config.log.tensorboard or find_spec("tensorboardX"),
        "log.tensorboard needs tensorboardX. Install the tensorboard extra.",
    )
    if config.checkpoint.dir and not is_url(config.checkpoint.dir):
        require_writable(Path(config.checkpoint.dir), f"checkpoint.dir={config.checkpoint.dir}")
    require_writable(Path(config.run.dir), f"run.dir={config.run.dir}")
    require_own_folder(Path(config.run.dir))
