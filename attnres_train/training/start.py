"""Gives an engine its first state: from the run's own checkpoint, from another model's weights, or from the seed."""

import logging
from pathlib import Path

import torch

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, require
from attnres_train.checkpoint.folder import FOLDER, Checkpoints, find_checkpoint, load, newest_first
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import MODEL_KINDS, DamagedCheckpointError, Manifest
from attnres_train.config.typed import build
from attnres_train.data.corpus import Corpus
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.settings import CONFIG
from attnres_train.residual.scheme import scheme_for
from attnres_train.residual.schemes.prenorm import PreNorm
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training.engine import Engine
from attnres_train.training.resume import changed_keys, check_can_start_from, check_resumable, gains_attnres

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
        return Progress(inherited=_take_weights(engine, corpus, Path(config.checkpoint.init_from)))
    engine.initialise()
    return Progress()


def check_init_from(config: Config, corpus: Corpus) -> None:
    """What one process can tell beforehand. A run that has a checkpoint of its own ignores the key."""
    if not config.checkpoint.init_from or newest_first(Path(config.run.dir, FOLDER)):
        return
    if checkpoint := _checkpoint_at(origin := Path(config.checkpoint.init_from)):
        check_can_start_from(Manifest.read(checkpoint), config, corpus)
    else:
        ModelFolder(origin, config)


def _checkpoint_at(origin: Path) -> Path | None:
    """None for a Hugging Face folder."""
    checkpoint = find_checkpoint(origin)
    require(
        checkpoint or (origin / CONFIG).is_file(),
        f"checkpoint.init_from={origin} is neither a checkpoint, nor a run with one, nor a Hugging Face folder "
        f"with a {CONFIG}. Correct the path.",
    )
    return checkpoint


def _take_weights(engine: Engine, corpus: Corpus, origin: Path) -> dict[str, float] | None:
    """Returns what they cost, if that is known. The optimizer's state, the step and the data start afresh."""
    control = engine.groups.control
    with control.together():
        found = _checkpoint_at(origin) if control.rank == 0 else None
    if checkpoint := control.from_rank(0, found):
        inherited = _take_checkpoint(engine, corpus, checkpoint)
    else:
        inherited = None
        _take_model_folder(engine, origin)
    engine.weights.all_gather_params()
    return inherited


def _take_checkpoint(engine: Engine, corpus: Corpus, path: Path) -> dict[str, float] | None:
    config, control = engine.config, engine.groups.control
    try:
        with control.together():
            shards = _shards_to_fill(engine, gains_attnres(Manifest.read(path), config))
        manifest = load(path, shards, lambda manifest: check_can_start_from(manifest, config, corpus), control)
    except DamagedCheckpointError as error:
        raise InputError(
            f"checkpoint.init_from={config.checkpoint.init_from}: {error}. Name an earlier checkpoint."
        ) from None
    log.info(f"  with the weights of {path}")
    for source in corpus.sources:
        if seen := manifest.progress.data.drawn.get(source.key):
            log.warning(
                f"  {source.entry} starts anew, though that run has trained on {seen:,} of its samples",
                extra=ON_ALL_RANKS,
            )
    parent = manifest.progress
    if manifest.config["checkpoint"]["init_from"] and not parent.inherited:
        return None
    flops = parent.flops or parent.tokens * training_flops_per_token(build(Config, manifest.config))
    own = {"tokens": parent.tokens, "flops": float(flops), "seconds": parent.seconds}
    return {name: value + (parent.inherited or {}).get(name, 0) for name, value in own.items()}


def _take_model_folder(engine: Engine, path: Path) -> None:
    config = engine.config
    with engine.groups.control.together():
        folder = ModelFolder(path, config)
        described = folder.description
        folder.fill(_shards_to_fill(engine, not described.block_size and config.residual.name != "prenorm"))
    log.info(f"  with the weights of {path}")
    if described.rope_base not in (None, config.model.rope_base):
        log.warning(
            f"  model.rope_base={config.model.rope_base}, though that model had {described.rope_base}",
            extra=ON_ALL_RANKS,
        )


def _shards_to_fill(engine: Engine, adds_attnres: bool) -> list[Shard]:
    """If a PreNorm model goes on with AttnRes, the new weights get their first values here, and are left out."""
    config = engine.config
    shards = [shard for shard in engine.shards(with_copies=True) if shard.name.startswith(MODEL_KINDS)]
    if not adds_attnres:
        return shards
    require(
        not config.residual.window,
        f"residual.window={config.residual.window} hides outputs that the PreNorm model of checkpoint.init_from="
        f"{config.checkpoint.init_from} relies on. Set residual.window=null.",
    )
    log.info("  from PreNorm, with the same function, except that model.norm_eps counts N x N times at N sources")
    scheme = scheme_for(config.residual, config.model)
    plain = PreNorm(config.residual, config.model)
    new = {
        f"weight/{config.model.read_name(read)}.{name}": weight
        for read in range(config.model.sublayers + 1)
        for name, weight in scheme.weights(read).items()
        if name not in plain.weights(read)
    }
    for shard in shards:
        if shard.name in new:  # they are constants, and so need no noise
            shard.values.copy_(new[shard.name].draw(torch.zeros(shard.full_shape))[shard.box])
    return [shard for shard in shards if shard.name not in new]
