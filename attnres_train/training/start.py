"""Gives an engine its first state: from the run's own checkpoint, from another model's weights, or from the seed."""

import logging
from pathlib import Path

from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.data.corpus import Corpus
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training.engine import Engine
from attnres_train.training.init_from import take_weights
from attnres_train.training.resume import changed_keys, check_resumable

log = logging.getLogger(__name__)


def resume_or_start(engine: Engine, corpus: Corpus) -> Progress:
    config = engine.config
    data = corpus.description()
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
        progress = manifest.progress
        progress.flops = progress.flops or float(progress.tokens * training_flops_per_token(config))
        engine.weights.all_gather_params()
        return progress

    log.info(f"Starting a new run in {config.run.dir}")
    if config.checkpoint.init_from:
        return Progress(inherited=take_weights(engine, corpus, config.checkpoint.init_from))
    engine.initialise()
    return Progress()
