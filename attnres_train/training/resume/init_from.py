"""`checkpoint.init_from`: a new run takes another model's weights, and nothing else."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from attnres_parallel.params.initialise import initialise
from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, require
from attnres_train.checkpoint.ancestry import ancestor_of, model_as_ancestor
from attnres_train.checkpoint.folder import load, read_manifest
from attnres_train.checkpoint.places import find_checkpoint, folder_of, newest_first
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import MODEL_KINDS, DamagedCheckpointError, Manifest
from attnres_train.checkpoint.trained import Trained
from attnres_train.checkpoint.vocabulary import TABLES, fill_table
from attnres_train.config.typed import build
from attnres_train.data.corpus import Corpus
from attnres_train.data.position import DataPosition, Splits
from attnres_train.data.tokenizer_files import TokenizerArchive, read_folder
from attnres_train.files.remote import AnyPath, any_path
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.hub import keep_originals, locate
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.settings import as_overrides, block_size
from attnres_train.model.mtp.spec import is_predictors
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import scheme_for
from attnres_train.residual.schemes.prenorm import PreNorm
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training.engine import Engine
from attnres_train.training.resume.checks import check_can_start_from, leaves_prenorm
from attnres_train.training.sources import open_corpus, splits_of
from attnres_train.training.tokenizer import archive_for

log = logging.getLogger(__name__)
_KEY = "checkpoint.init_from"


def with_like_sum(config: Config, earlier: Manifest | None = None) -> Config:
    """Settles `residual.like_sum` as the checkpoint that the run goes on from has it, or as its first weights need."""
    if config.residual.like_sum is not None or not block_size(config.residual):
        return config
    is_needed = earlier.config["residual"].get("like_sum") if earlier else _needs_like_sum(config)
    return replace(config, residual=replace(config.residual, like_sum=True)) if is_needed else config


def _needs_like_sum(config: Config) -> bool:
    if not (origin := config.checkpoint.init_from):
        return False
    if found := find_checkpoint(any_path(origin)):
        residual = _manifest_of(found, origin).config["residual"]
        is_prenorm = residual["name"] == "prenorm"
        inherited = residual.get("like_sum")
    else:
        described = Description(locate(_KEY, origin, with_weights=False))
        is_prenorm = not described.block_size
        inherited = described.like_sum
    return _averages(config.residual) if is_prenorm else bool(inherited)


def _averages(residual: ResidualConfig) -> bool:
    """Whether its first reads are the mean of all earlier outputs."""
    return bool(block_size(residual)) and residual.weighting == "softmax" and not residual.window


def check_init_from(config: Config, corpus: Corpus) -> None:
    """What one process can tell beforehand. A run that has a checkpoint of its own ignores the key."""
    if not (origin := config.checkpoint.init_from) or config.checkpoint.fork_from or newest_first(folder_of(config)):
        return
    config = with_like_sum(config)
    if checkpoint := find_checkpoint(any_path(origin)):
        manifest = _manifest_of(checkpoint, origin)
        check_can_start_from(manifest, config)
        _check_tokenizer(Trained(checkpoint, manifest, origin), config, corpus)
        open_corpus(config, past=inherited_splits(config))
    else:
        _checked_folder(config, corpus, origin)


def inherited_splits(config: Config) -> Splits:
    """How the weights that a new run starts from have used files."""
    origin = config.checkpoint.init_from
    checkpoint = origin and find_checkpoint(any_path(origin))
    return splits_of(_manifest_of(checkpoint, origin), config) if checkpoint and origin else {}


def inherited_archive(config: Config) -> TokenizerArchive:
    """Returns the tokenizer and the settings of the weights that a new run starts from."""
    if not (origin := config.checkpoint.init_from):
        return TokenizerArchive()
    if checkpoint := find_checkpoint(any_path(origin)):
        parent = Trained(checkpoint, _manifest_of(checkpoint, origin), origin)
        with _naming(origin):
            return replace(parent.archive, context_length=parent.context_length)
    return TokenizerArchive(pretrained=read_folder(locate(_KEY, origin, with_weights=True)))


def _check_tokenizer(parent: Trained, config: Config, corpus: Corpus) -> None:
    data = corpus.tokenizer
    if not data or config.data.allow_changes:
        return
    differences = (data.difference(known._replace(eod_id=data.eod_id)) for known in parent.tokenizers)
    if not (difference := next(filter(None, differences), "")):
        return
    try:
        trained_with = parent.tokenizer(None)
    except InputError:
        raise InputError(
            f"The data was prepared with the tokenizer {data.name}, but {_KEY}={parent.origin} was trained with "
            f"{parent.tokenizers[0].name}: {difference}. Prepare it again, or set data.allow_changes=true if that is "
            "meant."
        ) from None
    files = archive_for(corpus, TokenizerArchive()).tokenizer
    data.require_continues(files, trained_with, config.model.vocab_size, f"{_KEY}={parent.origin}")


def _checked_folder(config: Config, corpus: Corpus, origin: str) -> Path:
    path = locate(_KEY, origin, with_weights=True)
    folder = ModelFolder(path, config)
    if corpus.tokenizer and not config.data.allow_changes:
        folder.check_tokenizer(corpus.tokenizer, archive_for(corpus, TokenizerArchive()).tokenizer)
    if rope := folder.description.other_rope(config.model):
        log.warning(
            f"  its rotary positions change: that model had {as_overrides({f'model.{k}': v for k, v in rope.items()})}"
        )
    folder.warn_of_what_is_left_out()
    return path


@contextmanager
def _naming(origin: str | None) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError as error:
        raise InputError(f"{_KEY}={origin}: {error}. Name an earlier checkpoint.") from None


def _manifest_of(checkpoint: AnyPath, origin: str) -> Manifest:
    with _naming(origin):
        return Manifest.read(checkpoint)


def take_weights(engine: Engine, corpus: Corpus, origin: str) -> Progress:
    """Returns the new run's progress. The optimizer's state and the step start afresh."""
    control = engine.groups.control
    checkpoint = folder = None
    with control.error_guard():
        if control.rank == 0:  # which alone downloads
            checkpoint = find_checkpoint(any_path(origin))
            if checkpoint:
                _check_tokenizer(Trained(checkpoint, _manifest_of(checkpoint, origin), origin), engine.config, corpus)
            else:
                folder = _checked_folder(engine.config, corpus, origin)
            keep_originals(inherited_archive(engine.config).pretrained, Path(engine.config.run.dir))
    checkpoint, folder = control.from_rank(0, (checkpoint, folder))
    if checkpoint:
        progress = _take_checkpoint(engine, corpus, checkpoint)
    else:
        assert folder
        _take_model_folder(engine, folder)
        progress = Progress(ancestor=model_as_ancestor(origin))
    engine.runner.all_gather_params()
    return progress


def _take_checkpoint(engine: Engine, corpus: Corpus, path: AnyPath) -> Progress:
    config, control = engine.config, engine.groups.control
    with _naming(config.checkpoint.init_from):
        manifest = read_manifest(path, control)
        with control.error_guard():
            check_can_start_from(manifest, config)
            shards = _shards_to_fill(
                engine, leaves_prenorm(manifest, config), {chunk.name for chunk in manifest.chunks}
            )
        _load_with_more_ids(path, manifest, shards, engine)
    log.info(f"  with the weights of {path}")
    if (rope := Trained(path, manifest).config.model.rope) != config.model.rope:
        log.warning(
            f"  its rotary positions change: that model had base {rope.base:g}, stretched {rope.scaling.factor:g} x"
        )
    position = _position_after(manifest, corpus, config.run.seed)
    return Progress(data=position, inherited=_cost_of(manifest), ancestor=ancestor_of(manifest))


def _position_after(manifest: Manifest, corpus: Corpus, seed: int) -> DataPosition:
    """Each source goes on in that run's epoch, unless another seed or longer samples call for another order.

    The places in sources that this run lacks are kept too, for a restart or a later run that brings them back.
    """
    progress = manifest.progress
    inherited = dict(progress.data.orders) if seed == manifest.config["run"]["seed"] else {}
    for source in corpus.sources:
        splits = (progress.splits.get(corpus.identities[file]) for file in source.files)
        if orders := inherited.get(source.key):
            if all(length <= orders[-1].block for length in corpus.lengths):
                log.info(f"  {source.entry} goes on where that run had got to")
                continue
            del inherited[source.key]
            cause = "its samples are longer"
        elif source.key in progress.data.orders:
            cause = "run.seed is another"
        elif any(split and split.trained for split in splits):
            cause = "it has other files, or holds out another part"
        else:
            continue
        log.warning(
            f"warning: these weights have been trained on {source.entry}, and it starts anew, since {cause}. "
            "checkpoint.fork_from repeats nothing.",
            extra=ON_ALL_RANKS,
        )
    return DataPosition(orders=inherited)


def _load_with_more_ids(path: AnyPath, manifest: Manifest, shards: list[Shard], engine: Engine) -> None:
    """If the vocabulary has grown, a rank reads the whole of each table that it has a part of."""
    shape = (manifest.config["model"]["vocab_size"], engine.config.model.hidden)
    grown = {shard.name for shard in shards if shard.name in TABLES and shard.full_shape != shape}
    tables = {name: Shard(name, shape, (0, 0), torch.empty(shape)) for name in grown}
    load(
        path,
        manifest,
        [*tables.values(), *(shard for shard in shards if shard.name not in grown)],
        engine.groups.control,
    )
    for shard in shards:
        if shard.name in grown:
            fill_table(shard, tables[shard.name].values)


def _cost_of(manifest: Manifest) -> dict[str, float] | None:
    """Returns what its weights have cost, if that is known."""
    parent = manifest.progress
    if manifest.config["checkpoint"]["init_from"] and not parent.inherited:
        return None
    flops = parent.flops or parent.tokens * training_flops_per_token(build(Config, manifest.config))
    parent_totals = {"tokens": parent.tokens, "flops": float(flops), "seconds": parent.seconds}
    return {name: value + (parent.inherited or {}).get(name, 0) for name, value in parent_totals.items()}


def _take_model_folder(engine: Engine, path: Path) -> None:
    config, control = engine.config, engine.groups.control
    with control.error_guard():
        require(
            path.is_dir(),
            f"Rank {control.rank} does not see {path}. Put the model, or HF_HOME, where all nodes can read it.",
        )
        folder = ModelFolder(path, config)
        folder.fill(_shards_to_fill(engine, not folder.description.block_size and config.residual.name != "prenorm"))
    log.info(f"  with the weights of {config.checkpoint.init_from}")


def _shards_to_fill(engine: Engine, changes_scheme: bool, stored: Collection[str] = ()) -> list[Shard]:
    """The weights of a new scheme, and predictors that are not `stored`, get their first values here instead."""
    config = engine.config
    residual = config.residual
    shards = [shard for shard in engine.shards(with_copies=True) if shard.name.startswith(MODEL_KINDS)]
    new = {shard.name.partition("/")[2] for shard in shards if is_predictors(shard.name) and shard.name not in stored}
    if changes_scheme:
        if (_averages(residual) and residual.like_sum) or residual.name == "denseformer":
            log.info("  from PreNorm, with the same function")
        else:
            log.warning("  from PreNorm, but this residual scheme starts as another function", extra=ON_ALL_RANKS)
        scheme = scheme_for(residual, config.model)
        plain = PreNorm(residual, config.model)
        for read in range(config.model.sublayers + 1):
            names = scheme.weights(read).keys() - plain.weights(read).keys()
            new |= {f"{config.model.read_name(read)}.{name}" for name in names}
    for owned in engine.optimizer_shards:
        initialise(owned, config.run.seed, new)
    return [shard for shard in shards if shard.name.partition("/")[2] not in new]
