"""Opens a run's data for each of its stages, and says how much of it the run will use."""

import logging
from contextlib import suppress
from dataclasses import replace

from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, require
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.typed import build
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import Loader
from attnres_train.data.position import DataPosition, Splits, joined_splits
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe, StepRange
from attnres_train.schema.separation import with_documents_separated

log = logging.getLogger(__name__)

MANY_EPOCHS = 4


def open_corpus(config: Config, recipe: Recipe | None = None, past: Splits | None = None) -> Corpus:
    """`config` is that of one of the recipe's stages. `past` is how its weights have used files so far."""
    lengths = (recipe or Recipe(config)).lengths
    corpus = Corpus(config.data, config.train.seq_len, config.model.vocab_size, lengths, past)
    require(
        corpus.validation or not corpus.unvalidated or not config.eval.every,
        f"data.val_fraction={config.data.val_fraction} would validate on the end of {', '.join(corpus.unvalidated)}, "
        "which these weights have been trained on. Give data.val_sets, or set eval.every=0.",
    )
    return corpus


def splits_of(manifest: Manifest, config: Config) -> Splits:
    """Format version 1 stored none. They follow from its data: where it lay then, or among that of `config`."""
    if manifest.progress.splits or not manifest.data:
        return manifest.progress.splits
    old = build(Config, manifest.config)
    moved = replace(old.data, paths=config.data.paths, sources=config.data.sources, weights=None, phases=())
    if old.data.validation and config.data.validation:
        moved = replace(moved, val_paths=config.data.val_paths, val_sets=config.data.val_sets)
    keys = {source["key"] for source in manifest.data}
    lengths = [step_range.config.train.seq_len for step_range in Recipe(old).step_ranges]
    found = []
    for data in dict.fromkeys([old.data, moved]):
        with suppress(InputError):
            corpus = Corpus(data, old.train.seq_len, old.model.vocab_size, lengths)
            splits = corpus.splits(manifest.progress.data.tokens)
            sources = [source for source in corpus.sources if source.key in keys]
            files = (
                corpus.files
                if data == old.data and sources == corpus.sources
                else [f for s in sources for f in s.files]
            )
            found.append({name: splits[name] for name in map(corpus.identities.get, files) if name in splits})
    return joined_splits(*found)


def checked_against_data(config: Config, step: int = 1) -> Config:
    """Opens the data of the stages from `step` on, so that none fails weeks later. Loss masks keep documents apart."""
    recipe = Recipe(config)
    last = recipe.step_ranges[-1].config
    corpus = open_corpus(last, recipe)
    for period_config in recipe.configs(step):
        if (period_config.train.seq_len, period_config.data.training) != (last.train.seq_len, last.data.training):
            open_corpus(period_config, recipe)
    masked = {
        number: source.entry for number, source in enumerate(corpus.sources) if any(file.mask for file in source.files)
    }
    return with_documents_separated(config, masked) if masked else config


def loader_for(step_range: StepRange, corpus: Corpus, recipe: Recipe | None = None) -> Loader:
    """With the `recipe`, a window of `data.skip_steps` may reach beyond the step range."""
    config = step_range.config

    def loader_at(step: int) -> Loader:
        current = recipe.at(step) if recipe else step_range
        return loader_for(current if current.config.data.training == config.data.training else step_range, corpus)

    return Loader(
        corpus.sources,
        config.data,
        step_range.batch,
        config.run.seed,
        first_step=step_range.first,
        tokens_before=step_range.tokens_before,
        length=config.train.seq_len,
        later=[(later_config.train.seq_len, later_config.data) for later_config in step_range.later],
        loader_at=loader_at,
    )


def planned_epochs(recipe: Recipe, corpus: Corpus) -> list[float]:
    """Returns each source's epochs over the whole run. Step ranges that had other sources do not count."""
    epochs = [0.0] * len(corpus.sources)
    numbers = {source.entry: number for number, source in enumerate(corpus.sources)}
    for step_range in recipe.step_ranges:
        entries = [entry for _, entry in step_range.config.data.training]
        if step_range.first <= recipe.config.train.steps and set(entries) <= numbers.keys():
            planned = (
                list(range(len(entries)))
                if entries == [source.entry for source in corpus.sources]
                else [numbers[entry] for entry in entries]
            )
            loader = replace(loader_for(step_range, corpus), sources=[corpus.sources[number] for number in planned])
            last = min(step_range.last, recipe.config.train.steps)
            for number, tokens in zip(planned, loader.planned_tokens(last), strict=True):
                samples = corpus.sources[number].samples
                epochs[number] += tokens / (len(samples) * samples.length)
    return epochs


def announce(recipe: Recipe, corpus: Corpus) -> None:
    config = recipe.config
    last = recipe.at(config.train.steps)
    for name in list(config.stages)[last.stage :]:
        log.warning(f"warning: the run ends before stages.{name} begins. Lengthen it, or begin that stage earlier.")
    if (config.optim.warmup_tokens or 0) > last.tokens_after(config.train.steps):
        log.warning("warning: the run ends within its warm-up. Lengthen it, or lower optim.warmup_tokens.")
    for entry in corpus.unvalidated:
        log.info(f"Data: {entry} is left out of validation, since these weights have been trained on its end")
    for source, epochs in zip(corpus.sources, planned_epochs(recipe, corpus), strict=True):
        log.info(f"Data: {source.entry}, {len(source.samples):,} samples, {epochs:.2f} epochs")
        if epochs > MANY_EPOCHS:
            log.warning(
                f"warning: the run repeats {source.entry} {epochs:,.1f} times, and beyond about {MANY_EPOCHS} a model "
                "gains little from it. Add data, lower its weight, or shorten the run.",
                extra=ON_ALL_RANKS,
            )
        if cut := source.samples.cut_documents:
            log.warning(
                f"warning: {cut:,} documents of {source.entry} are longer than train.seq_len={source.samples.length}, "
                "and lose their ends; those that keep no answer are left out. Raise it, or shorten them.",
                extra=ON_ALL_RANKS,
            )


def announce_joined_samples(step_range: StepRange, corpus: Corpus, position: DataPosition) -> None:
    loader = loader_for(step_range, corpus)
    for number in sorted(step_range.config.data.drawn_sources()):
        if loader.cursor(number, position).joins_pieces:
            log.warning(
                f"warning: the present epoch of {corpus.sources[number].entry} began before train.seq_len="
                f"{step_range.config.train.seq_len} was planned. To repeat nothing, its samples are joined from the "
                "runs of text that are left. For whole long documents, give this stage a source of its own.",
                extra=ON_ALL_RANKS,
            )
