"""One job's work on a study. Several jobs may work on it at once, each taking the next run that nobody has."""

import logging
import time
from contextlib import ExitStack
from typing import Literal

from attnres_parallel.runtime.errors import ON_ALL_RANKS, RunError
from attnres_train.evaluation.during_training import TaskScorer
from attnres_train.study.agenda import BASELINE, TUNING_SEED, Agenda, StudyRun
from attnres_train.study.study import Study
from attnres_train.study.summary import conclude, plan_as_text
from attnres_train.training.bad_steps import TooManyBadStepsError
from attnres_train.training.job import Job, join_job
from attnres_train.training.period import release_memory
from attnres_train.training.sources import checked_against_data
from attnres_train.training.stopping import StopRequests
from attnres_train.training.trainer import start_and_train

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
_STOPPED = "The study has stopped. Its runs are kept, and the same command goes on."


def work_on(study: Study, stops: StopRequests) -> None:
    """All ranks call this together. Only the first reads and writes the study's folder."""
    first = study.config_of(StudyRun(study.ladder.rungs[0].width, BASELINE, study.target.optim.lr, None, TUNING_SEED))
    with join_job([checked_against_data(first)]) as job:
        control = job.control
        log.info(plan_as_text(study))
        with control.error_guard():
            if control.rank == 0:
                study.create()
        while True:
            job.watchdog.expect_progress_within(study.target.run.slow_timeout_seconds)
            if control.largest(any(stops.flags(study.target.run, 1).values())):
                raise RunError(_STOPPED)
            with ExitStack() as claim:
                order = None
                with control.error_guard():
                    order = _next_order(study, claim) if control.rank == 0 else None
                order = control.from_rank(0, order)
                if order == "done":
                    return
                if isinstance(order, StudyRun):
                    _train(job, study, order, stops)
                else:
                    time.sleep(POLL_SECONDS)


def _next_order(study: Study, claim: ExitStack) -> StudyRun | Literal["wait", "done"]:
    """`claim` holds the run that it returns. A job that finds all runs ended writes the report."""
    agenda = study.agenda()
    for run in agenda.pending:
        with ExitStack() as attempt:
            if attempt.enter_context(study.claim(run.folder)) and study.loss_of(run) is None:
                claim.push(attempt.pop_all())
                log.info(f"\n{_progress(study, agenda, run)}: {run.folder}")
                return run
    if agenda.pending:
        return "wait"
    with study.claim("report") as is_mine:
        if is_mine:
            log.info(f"\n{conclude(study, agenda)}")
    return "done" if is_mine else "wait"


def _progress(study: Study, agenda: Agenda, run: StudyRun) -> str:
    if run.seed == TUNING_SEED:
        return f"Tuning {run.scheme}"
    runs_an_arm = len(study.ladder.rungs) * study.request.seeds
    runs = runs_an_arm * (1 + len(study.schemes))
    ended = runs_an_arm * len(agenda.best) - sum(pending.seed != TUNING_SEED for pending in agenda.pending)
    return f"Run {ended + 1} of the ladder's {runs}"


def _train(job: Job, study: Study, run: StudyRun, stops: StopRequests) -> None:
    with job.control.error_guard():
        config = checked_against_data(study.config_of(run))
    try:
        if start_and_train(job, config, stops, TaskScorer(job)).stop_reason:
            raise RunError(_STOPPED)
    except TooManyBadStepsError:
        log.warning("This run has diverged, and counts as the worst.", extra=ON_ALL_RANKS)
    release_memory(job.device)
