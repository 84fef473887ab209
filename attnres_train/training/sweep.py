"""Trains the runs of a sweep one after another, in one job."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, RunError
from attnres_train.config.typed import as_plain, flatten
from attnres_train.loading import load_config
from attnres_train.monitor.run_folder import read_status, record_failure
from attnres_train.schema.config import Config
from attnres_train.schema.keys import in_effect, is_non_semantic
from attnres_train.schema.sections import HistoryConfig
from attnres_train.training.callbacks.tasks import Scorer
from attnres_train.training.job import Job
from attnres_train.training.period import release_memory
from attnres_train.training.stopping import StopRequests
from attnres_train.training.trainer import start_and_train

log = logging.getLogger(__name__)


def run_sweep(job: Job, runs: Sequence[Config], stops: StopRequests, scorer: Scorer) -> None:
    """A run that fails does not hold up the others."""
    failed = []
    for number, config in enumerate(runs, 1):
        is_finished = job.control.from_rank(0, job.control.rank == 0 and _is_finished(config))
        log.info(f"\nRun {number} of {len(runs)}: {config.run.dir}{' is finished' if is_finished else ''}")
        if is_finished:
            continue
        try:
            reason = start_and_train(job, config, stops, scorer).stop_reason
            if reason and not reason.startswith("callback"):  # which means its own run alone
                log.info("The sweep stops here. The same command goes on with it.")
                break
        except RunError as error:
            log.warning(f"This run failed: {error}", extra=ON_ALL_RANKS)
            failed.append(config.run.dir)
            if job.control.rank == 0:  # it may have failed before it had a monitor
                record_failure(Path(config.run.dir), str(error))
        if job.device.type == "cuda":
            release_memory(job.device)
            torch.cuda.reset_peak_memory_stats()
    if failed:
        raise RunError(f"{len(failed)} of {len(runs)} runs failed, as their status.json explains: {', '.join(failed)}")


def _is_finished(config: Config) -> bool:
    """Even if its checkpoints have been deleted. A run whose settings differ goes through the rules for resuming."""
    folder = Path(config.run.dir)
    if read_status(folder).get("state") != "finished":
        return False
    try:
        saved = load_config(name=str(folder / "config.yaml"), is_trusted=False)
    except InputError:
        return False
    left_to_the_run: Any = {
        key: None for key in ("like_sum", "query_lr_multiplier") if getattr(config.residual, key) is None
    }
    saved = replace(saved, residual=replace(saved.residual, **left_to_the_run))
    return _what_is_trained(saved) == _what_is_trained(config)


def _what_is_trained(config: Config) -> dict[str, object]:
    config = replace(config, history=HistoryConfig())
    values = flatten(as_plain(config))
    return {key: in_effect(key, value) for key, value in values.items() if not is_non_semantic(key)}
