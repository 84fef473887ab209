"""Gives an engine its first state: from the run's own checkpoint, from another run's weights, or from the seed."""

import logging
from pathlib import Path

from attnres_parallel.errors import InputError
from attnres_train.checkpoint.folder import Checkpoints, load, newest_first
from attnres_train.checkpoint.resume import changed_keys, check_can_start_from, check_resumable
from attnres_train.checkpoint.storage import MANIFEST, DamagedCheckpointError
from attnres_train.data.corpus import Corpus
from attnres_train.engine import Engine
from attnres_train.progress import Progress

log = logging.getLogger(__name__)


def resume_or_start(engine: Engine, corpus: Corpus) -> Progress:
    config, data = engine.config, corpus.description()
    checkpoints = Checkpoints(Path(config.run.dir), engine.groups.control)
    shards = engine.shards(with_copies=True)
    if manifest := checkpoints.load_newest(shards, lambda manifest: check_resumable(manifest, config, data)):
        log.info(f"Resuming {config.run.dir} after step {manifest.progress.step}")
        for key, (old, new) in changed_keys(manifest, config).items():
            log.info(f"  {key} changes from {old} to {new}")
            if key.startswith("optim.") or key in ("train.steps", "train.global_batch"):
                manifest.progress.recent_losses = []  # the loss may now jump, and that is no spike
        for source in corpus.sources:
            if source.key not in {old["key"] for old in manifest.data}:
                log.info(f"  {source.entry} joins, at its sample {manifest.progress.data.drawn.get(source.key, 0)}")
        engine.optimizer.publish()
        return manifest.progress

    log.info(f"Starting a new run in {config.run.dir}")
    if config.checkpoint.init_from:
        _take_weights(engine, corpus, Path(config.checkpoint.init_from))
    else:
        engine.initialise()
    return Progress()


def _take_weights(engine: Engine, corpus: Corpus, origin: Path) -> None:
    """The optimizer's state, the step and the data start afresh."""
    config, control = engine.config, engine.groups.control
    candidates = (
        [origin] if (origin / MANIFEST).exists() else newest_first(origin / "checkpoints") or newest_first(origin)
    )
    path = control.from_rank(0, next(iter(candidates), None))
    if path is None:
        raise InputError(f"checkpoint.init_from={origin} is neither a checkpoint nor a run with one. Correct the path.")
    shards = [shard for shard in engine.shards(with_copies=True) if shard.name.startswith(("weight/", "buffer/"))]
    try:
        manifest = load(path, shards, lambda manifest: check_can_start_from(manifest, config), control)
    except DamagedCheckpointError as error:
        raise InputError(f"checkpoint.init_from={origin}: {error}. Name an earlier checkpoint.") from None
    engine.optimizer.publish()
    log.info(f"  with the weights of {path}")
    for source in corpus.sources:
        if seen := manifest.progress.data.drawn.get(source.key):
            log.warning(f"  {source.entry} starts anew, though that run has trained on {seen:,} of its samples")
