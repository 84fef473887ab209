"""Gives a run its first state: from its own checkpoint, another run's, a model's weights, or the seed."""

import logging
import uuid
from functools import partial
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.ancestry import ancestor_of
from attnres_train.checkpoint.folder import Checkpoints, load, read_manifest
from attnres_train.checkpoint.places import checkpoint_of, find_checkpoint, folder_of, newest_first
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest, UnusableCheckpointError
from attnres_train.checkpoint.trained import Trained
from attnres_train.config.typed import build
from attnres_train.data.corpus import Corpus
from attnres_train.files.remote import AnyPath, any_path
from attnres_train.huggingface.hub import keep_originals
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.history import with_history
from attnres_train.schema.recipe import Recipe
from attnres_train.training.data_checks import check_data, check_new_run
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job
from attnres_train.training.period import Period
from attnres_train.training.resume.checks import (
    announce_changes,
    check_changes_take_effect,
    check_long_enough,
    check_resumable,
    check_same_sources,
    with_stored_query_rate,
    without_stored_secrets,
)
from attnres_train.training.resume.init_from import inherited_archive, inherited_splits, take_weights, with_like_sum
from attnres_train.training.sources import announce, announce_joined_samples, splits_of

log = logging.getLogger(__name__)


def resume_or_start(job: Job, config: Config) -> tuple[Period, Progress]:
    control = job.control
    checkpoints = Checkpoints(Path(config.run.dir), control, config.checkpoint.dir)
    if resumed := checkpoints.load_newest(partial(_go_on_from, job, config, config.run.dir)):
        return resumed
    if config.checkpoint.fork_from:
        return _fork(job, config)
    with control.error_guard():
        settled = with_like_sum(config) if control.rank == 0 else config
        if control.rank == 0 and not config.checkpoint.init_from:
            keep_originals({}, Path(config.run.dir))
        past = inherited_splits(config) if control.rank == 0 else {}
        archive = inherited_archive(config) if control.rank == 0 else None
    period = Period(job, Recipe(control.from_rank(0, settled)), 1, control.from_rank(0, past), archive)
    with control.error_guard():
        if control.rank == 0:
            check_new_run(period.recipe, period.corpus)
    announce(period.recipe, period.corpus)
    log.info(f"Starting a new run in {config.run.dir}")
    return period, first_weights(period.engine, period.corpus)


def first_weights(engine: Engine, corpus: Corpus) -> Progress:
    if origin := engine.config.checkpoint.init_from:
        return take_weights(engine, corpus, origin)
    engine.initialise()
    return Progress(ancestor=engine.groups.control.from_rank(0, uuid.uuid4().hex))


def next_period(job: Job, recipe: Recipe, step: int) -> Period:
    """With the state that the run has just saved, after `step`."""
    path = checkpoint_of(recipe.config, step)
    return _period_after(job, recipe, path, read_manifest(path, job.control), f"the checkpoint of step {step}")


def _period_after(job: Job, recipe: Recipe, path: AnyPath, manifest: Manifest, checkpoint: str) -> Period:
    """The same at a restart and between two stages: in both, the files may have changed since the checkpoint."""
    control = job.control
    step = manifest.progress.step + 1
    config = recipe.at(step).config
    with control.error_guard():
        past = splits_of(manifest, config) if control.rank == 0 else {}
        archive = Trained(path, manifest, config.run.dir).archive if control.rank == 0 else None
    period = Period(job, recipe, step, control.from_rank(0, past), archive)
    with control.error_guard():
        check_same_sources(manifest, config, period.corpus.description(), checkpoint)
        if control.rank == 0:
            held_out = (file for samples in period.corpus.validation.values() for file, _ in samples.spans)
            validates_as_before = all(period.corpus.identities[file] in past for file in held_out)
            known = [source["key"] for source in manifest.data] if validates_as_before else []
            check_data(config.data, period.corpus, known)
    _fill(period, path, manifest)
    announce_joined_samples(recipe.at(step), period.corpus, manifest.progress.data)
    return period


def check_fork_from(config: Config) -> Trained | None:
    """The checkpoint to fork from, unless the run has one of its own."""
    if not (origin := config.checkpoint.fork_from) or newest_first(folder_of(config)):
        return None
    key = f"checkpoint.fork_from={origin}"
    path = find_checkpoint(any_path(origin))
    if path is None:
        raise InputError(f"{key} is neither a checkpoint nor a run with one. Correct the path.")
    try:
        trunk = Trained(path, Manifest.read(path), origin)
        require(not trunk.manifest.averaged, f"{key} is an average, with no optimizer state. Use checkpoint.init_from.")
        recipe = _recipe_after(without_stored_secrets(trunk.manifest, config), config, key)
    except UnusableCheckpointError as error:
        raise InputError(f"{key}: {error}. Name an earlier checkpoint.") from None
    step = trunk.manifest.progress.step
    require(
        recipe.config.train.steps > step,
        f"{key} is at step {step}, so this run has no step left. Raise train.steps or train.tokens: both count from "
        "the start of that run.",
    )
    stop_at = config.train.stop_at
    require(not stop_at or stop_at > step, f"{key} is at step {step}, past train.stop_at. Set train.stop_at=null.")
    return trunk


def _fork(job: Job, config: Config) -> tuple[Period, Progress]:
    origin = str(config.checkpoint.fork_from)
    path = None
    with job.control.error_guard():
        if job.control.rank == 0 and (trunk := check_fork_from(config)):
            keep_originals(trunk.archive.pretrained, Path(config.run.dir))
            path = trunk.path
    path = job.control.from_rank(0, path)
    assert path
    try:
        return _go_on_from(job, config, origin, path)
    except UnusableCheckpointError as error:
        raise InputError(f"checkpoint.fork_from={origin}: {error}. Name an earlier checkpoint.") from None


def _go_on_from(job: Job, config: Config, origin: str, path: AnyPath) -> tuple[Period, Progress]:
    manifest = without_stored_secrets(read_manifest(path, job.control), config)
    progress = manifest.progress
    checkpoint = f"the checkpoint of step {progress.step} in {origin}"
    with job.control.error_guard():
        recipe = _recipe_after(manifest, config, checkpoint)
    period = _period_after(job, recipe, path, manifest, checkpoint)
    progress.ancestor = job.control.from_rank(0, ancestor_of(manifest) if job.control.rank == 0 else "")

    announce(recipe, period.corpus)
    log.info(f"{'Resuming' if origin == config.run.dir else 'Forking'} {origin} after step {progress.step}")
    announce_changes(manifest, recipe)
    for source in period.corpus.sources:
        if source.key not in {old["key"] for old in manifest.data}:
            log.info(f"  {source.entry} joins, after {progress.data.tokens.get(source.key, 0):,} of its tokens")
    progress.flops = progress.flops or float(progress.tokens * training_flops_per_token(config))
    return period, progress


def _recipe_after(manifest: Manifest, config: Config, checkpoint: str) -> Recipe:
    config = with_stored_query_rate(with_like_sum(config, manifest), manifest)
    check_resumable(manifest, config, checkpoint)
    progress = manifest.progress
    recipe = Recipe(with_history(config, build(Config, manifest.config), progress.step, progress.data.skipped))
    check_long_enough(manifest, recipe, checkpoint)
    check_changes_take_effect(manifest, recipe, checkpoint)
    return recipe


def _fill(period: Period, path: AnyPath, manifest: Manifest) -> None:
    load(path, manifest, period.engine.shards(with_copies=True), period.engine.groups.control)
    period.engine.runner.all_gather_params()
