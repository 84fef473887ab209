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
    from attnres_train.loading import load_sweep
    from attnres_train.schema.config import to_yaml
    from attnres_train.training.early_checks import check_without_torch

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

    from attnres_train.evaluation.during_training import TaskScorer
    from attnres_train.training.api import train_runs

    train_runs(configs, stops, TaskScorer, is_sweep, then=stops.ignore_further_signals)


def _check_with_torch(configs: list[Config], gpu_gib: float | None) -> None:
    import torch

    from attnres_train.monitor.console import start_logging
    from attnres_train.planning.memory_check import check_memory
    from attnres_train.training.api import check_run
    from attnres_train.training.device import usable_device
    from attnres_train.training.early_checks import next_step

    start_logging(0, sys.stderr)  # stdout is for run.dir
    recipes = [check_run(config) for config in configs]
    device = usable_device([config for recipe in recipes for config in recipe.configs()])
    gpu_bytes = (gpu_gib or 80) * 2**30
    if not gpu_gib and device.type == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
    is_assumed = not gpu_gib and device.type != "cuda"  # a login node has no GPU
    for recipe in recipes:
        check_memory(recipe, next_step(recipe.config), gpu_bytes, is_assumed)
