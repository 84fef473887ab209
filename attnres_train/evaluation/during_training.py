"""Scores `eval.tasks` between two steps. The weights reach a model for inference through files, as for `eval`."""

from __future__ import annotations

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, RunError
from attnres_parallel.runtime.fusion import uncompiled
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.places import FOLDER
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import MODEL_KINDS, Manifest
from attnres_train.checkpoint.trained import Trained
from attnres_train.config.typed import as_plain
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.inference.generation import Generator
from attnres_train.inference.launch import for_this_machine, layout_for
from attnres_train.inference.limits import BATCH, CHUNK
from attnres_train.inference.model import Model
from attnres_train.schema.config import Config
from attnres_train.training.job import Job
from attnres_train.training.leg import Leg, release_memory

if TYPE_CHECKING:
    from attnres_train.evaluation.tasks import Tasks

log = logging.getLogger(__name__)


class TaskScorer:
    """The trainer's `Scorer`. It reads the engine's weights, and changes nothing of it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks: dict[tuple[tuple[str, ...], int], Tasks] = {}  # on the first rank
        self._tokenizer: Tokenizer

    def check(self, leg: Leg) -> None:
        if not (configs := [config for config in leg.recipe.configs() if config.eval.tasks]):
            return
        with self._job.control.together():
            run = Path(leg.config.run.dir)
            self._tokenizer = Trained(run / FOLDER / "next", _manifest(leg, Progress()), str(run)).tokenizer(None)
            for tasks in filter(None, map(self._tasks_of, configs)):
                tasks.load(tasks.specs)

    def score(self, leg: Leg, progress: Progress) -> dict[str, Any]:
        folder = Path(leg.config.run.dir, ".scoring")
        try:
            with uncompiled():  # prompts come in all sizes
                return self._score(leg, _manifest(leg, progress), folder)
        except (InputError, RunError) as error:
            log.warning(
                f"warning: eval.tasks failed at step {progress.step}, and training goes on. {error}", extra=ON_ALL_RANKS
            )
            return {}
        finally:
            if self._job.control.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            release_memory(self._job.device)

    def _score(self, leg: Leg, manifest: Manifest, folder: Path) -> dict[str, Any]:
        from attnres_train.evaluation.harness import run_tasks

        job = self._job
        if job.control.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)  # of a job that was killed here
        weights = (shard for shard in leg.engine.shards(with_copies=False) if shard.name.startswith(MODEL_KINDS))
        on_host = [shard._replace(values=shard.values.to("cpu", copy=True)) for shard in weights]
        path = Checkpoints(folder, job.control).save(manifest, on_host)
        del on_host
        trained = Trained(path, manifest, str(path))
        config = for_this_machine(trained.config, leg.config.run.device, None)
        groups = job.groups_for(layout_for(config.model, job.control.group.size(), None), config.run)
        model, _ = Model.load(trained, config, replace(groups, report_progress=job.watchdog.report_progress))
        generator = Generator(model, self._tokenizer, CHUNK)
        results = run_tasks(generator, self._tasks_of(leg.config), BATCH, config.eval.tasks_limit)
        return results and {"step": manifest.progress.step, "training_tokens": manifest.progress.tokens} | results

    def _tasks_of(self, config: Config) -> Tasks | None:
        if self._job.control.rank:
            return None
        from attnres_train.evaluation.tasks import Tasks

        key = config.eval.tasks, config.train.seq_len
        if key not in self._tasks:
            self._tasks[key] = Tasks(config.eval.tasks, False, config.train.seq_len)
        return self._tasks[key]


def _manifest(leg: Leg, progress: Progress) -> Manifest:
    return Manifest(progress, as_plain(leg.recipe.config), leg.corpus.description(), chunks=[])
