"""Trains or checks the runs that a command or a script has configured."""

import logging
from collections.abc import Callable
from pathlib import Path

from attnres_train.monitor.run_folder import read_status
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.serving.advice import describe_engines, engine_refusals
from attnres_train.training.callbacks.tasks import Scorer
from attnres_train.training.data_checks import check_new_run
from attnres_train.training.early_checks import next_step
from attnres_train.training.job import Job, join_job
from attnres_train.training.resume.init_from import check_init_from
from attnres_train.training.resume.start import check_fork_from
from attnres_train.training.sources import announce, checked_against_data, open_corpus
from attnres_train.training.stopping import StopRequests
from attnres_train.training.sweep import run_sweep
from attnres_train.training.trainer import Outcome, start_and_train

log = logging.getLogger(__name__)


def train_runs(
    configs: list[Config],
    stops: StopRequests,
    make_scorer: Callable[[Job], Scorer],
    is_sweep: bool = False,
    then: Callable[[], None] = lambda: None,
) -> Outcome | None:
    """Calls `then` before the ranks part. A sweep has no single outcome."""
    configs = [checked_against_data(config, next_step(config)) for config in configs]
    outcome = None
    with join_job(configs) as job:
        for lines in dict.fromkeys(describe_engines(engine_refusals(config)) for config in configs):
            log.info(lines)
        if is_sweep:
            run_sweep(job, configs, stops, make_scorer(job))
        else:
            outcome = start_and_train(job, configs[0], stops, make_scorer(job))
            if job.control.rank == 0 and read_status(Path(configs[0].run.dir)).get("state") == "finished":
                log.info(f"To train on, raise train.{'tokens' if configs[0].train.tokens else 'steps'}.")
        then()
    return outcome


def check_run(config: Config) -> Recipe:
    """Checks the data and the weights that the run would start from, and announces the data and the engines."""
    step = next_step(config)
    recipe = Recipe(checked_against_data(config, step))
    corpus = open_corpus(recipe.at(step).config, recipe)
    check_init_from(recipe.config, corpus)
    if not check_fork_from(recipe.config) and step == 1:
        check_new_run(recipe, corpus)
    announce(recipe, corpus)
    log.info(describe_engines(engine_refusals(recipe.config)))
    return recipe
