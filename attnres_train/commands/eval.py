"""Measure a trained model's loss, or run benchmarks on it.

By default it gives the loss, perplexity and bits per byte on the run's own
held-out data. --tasks needs the `eval` extra.

examples:
  attnres eval runs/first
  attnres eval runs/first --data data/books --json
  attnres eval runs/first --tasks hellaswag gsm8k --limit 100

In the manual: docs/evaluate.md
"""

from __future__ import annotations

import argparse
import json
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_parallel.runtime.world import launcher_rank
from attnres_train.commands.model_flags import add_model_arguments, count, reserved_stdout
from attnres_train.inference.limits import BATCH
from attnres_train.kernels.limits import MOST_POSITIONS

if TYPE_CHECKING:
    from attnres_train.checkpoint.trained import Trained
    from attnres_train.schema.config import Config

FORMAT_VERSION = 1  # of --json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--data", nargs="+", action="extend", metavar="PREFIX", help="prepared data (default: the run's held-out data)"
    )
    what.add_argument(
        "--tasks",
        nargs="+",
        action="extend",
        metavar="TASK",
        help="benchmarks instead: lm-evaluation-harness's names, its YAML files, or `paper`",
    )
    parser.add_argument("--limit", type=count, metavar="N", help="samples of each source, or examples of each task")
    parser.add_argument(
        "--seq-len", type=count, metavar="N", help="the context for --data and --tasks (default: train.seq_len)"
    )
    parser.add_argument("--allow-code", action="store_true", help="let tasks execute code that the model writes")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_model_arguments(parser, batch_default=f"train.micro_batch, or {BATCH} for --tasks")


def run(args: argparse.Namespace) -> None:
    require((args.seq_len or 0) <= MOST_POSITIONS, f"--seq-len {args.seq_len} must be at most {MOST_POSITIONS}.")
    require(
        args.data or args.tasks or not args.seq_len,
        f"--seq-len {args.seq_len} needs --data or --tasks: the held-out samples have the run's train.seq_len.",
    )
    require(
        not args.tasks or find_spec("lm_eval"),
        "--tasks needs lm-evaluation-harness. Install the eval extra: pip install '.[eval]' in a checkout.",
    )
    with reserved_stdout() as write:
        from attnres_train.huggingface.opened import open_model
        from attnres_train.monitor.console import start_logging

        start_logging(launcher_rank(), sys.stderr)
        trained = open_model(args.run)

        from attnres_train.inference.launch import for_this_machine

        config = for_this_machine(trained.config, args.device, args.dtype)
        loaded, results, table = (_benchmarks if args.tasks else _loss)(args, trained, config)
        if results:  # on rank 0
            origin = {
                "format_version": FORMAT_VERSION,
                "checkpoint": str(loaded.path),
                "step": loaded.manifest.progress.step,
            }
            _keep(loaded, results)
            heading = f"{loaded.path}, after step {origin['step']}" if origin["step"] else loaded.path
            write(f"{json.dumps(origin | results, default=str)}\n" if args.json else f"{heading}\n{table}\n")


def _loss(args: argparse.Namespace, trained: Trained, config: Config) -> tuple[Trained, dict[str, Any], str]:
    from attnres_train.evaluation.loss import format_losses, measure_loss
    from attnres_train.evaluation.sources import held_out, whole_files
    from attnres_train.inference.launch import join_ranks
    from attnres_train.inference.model import Model

    if args.data:
        selections = whole_files(trained, args.data, args.seq_len or config.train.seq_len, args.limit)
    else:
        selections = held_out(trained, args.limit)
    tokenizer = None
    try:
        tokenizer = trained.tokenizer(args.tokenizer)
    except InputError as error:
        if args.tokenizer is not None:
            raise
        print(f"No bits per byte, which need the tokenizer: {error}", file=sys.stderr)
    with join_ranks(config, args.tp, args.timeout) as groups:
        model, loaded = Model.load(trained, config, groups)
        results = measure_loss(model, selections, args.batch or config.train.micro_batch, tokenizer)
    return loaded, results, format_losses(results) if results else ""


def _benchmarks(args: argparse.Namespace, trained: Trained, config: Config) -> tuple[Trained, dict[str, Any], str]:
    from attnres_train.evaluation.harness import format_scores, run_tasks
    from attnres_train.evaluation.tasks import Tasks
    from attnres_train.inference.generation import Generator
    from attnres_train.inference.launch import join_ranks
    from attnres_train.inference.model import Model

    tokenizer = trained.tokenizer(args.tokenizer)
    length = args.seq_len or config.train.seq_len
    with join_ranks(config, args.tp, args.timeout) as groups:
        with groups.control.error_guard():
            tasks = Tasks(args.tasks, args.allow_code, length) if groups.rank == 0 else None
        model, loaded = Model.load(trained, config, groups)
        report = run_tasks(Generator(model, tokenizer, args.chunk), tasks, args.batch or BATCH, args.limit)
    return loaded, report, format_scores(report) if report else ""


def _keep(trained: Trained, results: dict[str, Any]) -> None:
    """In the folder of the run that saved the checkpoint, where `report` finds it."""
    from attnres_train.checkpoint.places import name_of
    from attnres_train.monitor.run_folder import append_row

    progress = trained.manifest.progress
    try:
        if (folder := trained.run_dir) and trained.path.name == name_of(progress.step):  # not one that was set aside
            append_row(folder, "evals", {"step": progress.step, "training_tokens": progress.tokens} | results)
    except RunError as error:
        print(f"The scores are not kept in the run's folder. {error}", file=sys.stderr)
