"""Scores `eval.tasks` between two steps. It loads the step's checkpoint, as `eval` would."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, RunError
from attnres_parallel.runtime.fusion import uncompiled
from attnres_train.checkpoint.places import checkpoint_of
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.trained import Trained
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.inference.generation import Generator
from attnres_train.inference.launch import for_this_machine, layout_for
from attnres_train.inference.limits import BATCH, CHUNK
from attnres_train.inference.model import Model
from attnres_train.schema.config import Config
from attnres_train.training.job import Job
from attnres_train.training.period import Period, release_memory

if TYPE_CHECKING:
    from attnres_train.evaluation.tasks import Tasks

log = logging.getLogger(__name__)


class TaskScorer:
    """The trainer's `Scorer`. It leaves the engine alone."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks: dict[tuple[tuple[str, ...], int], Tasks] = {}  # on the first rank
        self._tokenizer: Tokenizer

    def check(self, period: Period) -> None:
        if not (configs := [config for config in period.recipe.configs() if config.eval.tasks]):
            return
        with self._job.control.error_guard():
            upcoming = Trained(
                checkpoint_of(period.config, 0), period.manifest(Progress()), period.config.run.dir, period.archive
            )
            try:
                self._tokenizer = upcoming.tokenizer(None)
                for tasks in filter(None, map(self._tasks_of, configs)):
                    tasks.load(tasks.specs)
            except InputError as error:
                raise InputError(
                    f"eval.tasks cannot be scored during training. {error}\nAny flag named here is one of `attnres "
                    "eval`: to use it, take the task out of eval.tasks, and score the run with that command."
                ) from None

    def score(self, period: Period, progress: Progress) -> dict[str, Any]:
        try:
            with uncompiled():  # prompts come in all sizes
                return self._score(period, progress)
        except (InputError, RunError) as error:
            log.warning(
                f"warning: eval.tasks failed at step {progress.step}, and training goes on. {error}", extra=ON_ALL_RANKS
            )
            return {}
        finally:
            release_memory(self._job.device)

    def _score(self, period: Period, progress: Progress) -> dict[str, Any]:
        from attnres_train.evaluation.harness import run_tasks

        job = self._job
        path = checkpoint_of(period.config, progress.step)
        trained = Trained(path, period.manifest(progress), str(path))
        config = for_this_machine(trained.config, period.config.run.device, None)
        groups = job.groups_for(layout_for(config.model, job.control.group.size(), None), config.run)
        model, _ = Model.load(trained, config, replace(groups, report_progress=job.watchdog.report_progress))
        generator = Generator(model, self._tokenizer, CHUNK)
        results = run_tasks(generator, self._tasks_of(period.config), BATCH, config.eval.tasks_limit)
        return results and {"step": progress.step, "training_tokens": progress.tokens} | results

    def _tasks_of(self, config: Config) -> Tasks | None:
        if self._job.control.rank:
            return None
        from attnres_train.evaluation.tasks import Tasks

        key = config.eval.tasks, config.train.seq_len
        if key not in self._tasks:
            self._tasks[key] = Tasks(config.eval.tasks, False, config.train.seq_len)
        return self._tasks[key]
