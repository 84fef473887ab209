"""Check that a layout computes what one process does.

Launch it like `attnres train`, with the same keys. It narrows the model, takes
a step on random tokens, and compares gradients and updates with those of one
process. It also checks the order of the ranks' exchanges. It reads no data,
writes no file, and exits 1 if a check fails.

example:
  torchrun --nproc-per-node 2 -m attnres_train verify parallel.pp=2

In the manual: docs/parallelism.md
"""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING

from attnres_parallel.runtime.errors import RunError
from attnres_train.commands.config_flags import add_config_arguments, config_from

if TYPE_CHECKING:
    from attnres_train.schema.config import Config
    from attnres_train.training.job import Job

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from attnres_parallel.runtime.world import world_size
    from attnres_train.schema.recipe import Recipe

    recipe = Recipe(config_from(args))
    recipe.check_layout(world_size())
    from attnres_train.training.job import join_job
    from attnres_train.verify.shrink import shrink

    # Stages that differ only in what shrinking takes away are checked once.
    steps = [step_range.at_its_batch for step_range in recipe.step_ranges]
    shrunk = [shrink(config, config.layout(world_size())) for config in steps]
    distinct = list({repr(config): config for config in shrunk}.values())
    with join_job(distinct) as job:
        for number, config in enumerate(distinct, 1):
            if len(distinct) > 1:
                log.info(f"\nPart {number} of the recipe's {len(distinct)}")
            _verify(job, config)
    log.info("This layout equals one process.")


def _verify(job: Job, config: Config) -> None:
    from attnres_train.training.engine import Engine
    from attnres_train.verify.compare import compare_with_one_process
    from attnres_train.verify.order import first_fault, record_step

    layout, groups = job.begin(config)
    comparisons = compare_with_one_process(config, layout, groups)
    for comparison in comparisons:
        log.info(comparison)
    fault = None
    if layout.world > 1 and layout.config.engine == "megatron":
        engine = Engine(config, layout, groups)
        engine.initialise()
        fault = first_fault(record_step(engine), groups.control)
        log.info(f"order and buffers of the exchanges: {fault or 'ok'}")
    for comparison in comparisons:
        if comparison.failures:
            raise RunError(f"This layout differs from one process in its {comparison}. Do not train with it.")
    if fault:
        raise RunError(f"This layout breaks a rule of NCCL: {fault}. Do not train with it.")
