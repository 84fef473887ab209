"""Opens a run's data for each of its stages, and says how much of it the run will use."""

import logging
from dataclasses import replace

from attnres_parallel.runtime.errors import ON_ALL_RANKS, require
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import Loader
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe, Stretch

log = logging.getLogger(__name__)

MANY_EPOCHS = 4


def open_corpus(config: Config, recipe: Recipe | None = None) -> Corpus:
    """`config` is that of one of the recipe's stages."""
    return Corpus(config.data, config.train.seq_len, config.model.vocab_size, (recipe or Recipe(config)).lengths)


def checked_against_data(config: Config, step: int = 1) -> Config:
    """Opens the data of the stages from `step` on, so that none fails weeks later. Loss masks keep documents apart."""
    recipe = Recipe(config)
    last = recipe.stretches[-1].config
    corpus = open_corpus(last, recipe)
    for each in recipe.configs(step):
        if (each.train.seq_len, each.data.training) != (last.train.seq_len, last.data.training):
            open_corpus(each, recipe)

    if any(file.mask for source in corpus.sources for file in source.files):
        config = replace(config, data=replace(config.data, separate_documents=True))
    since_history = max((each.until_step for each in config.history.earlier), default=0) + 1
    if masked := next((file.prefix for file in corpus.files if file.mask), None):
        require(
            all(each.data.separate_documents for each in Recipe(config).configs(since_history)),
            f"{masked} has a loss mask, so attention must stay within its documents. "
            "Set data.separate_documents=true, in every stage.",
        )
    return config


def loader_for(stretch: Stretch, corpus: Corpus) -> Loader:
    config = stretch.config
    return Loader(corpus.sources, config.data, stretch.batch, config.run.seed, stretch.first, stretch.tokens_before)


def planned_epochs(recipe: Recipe, corpus: Corpus) -> list[float]:
    """Of each source, over the whole run. Stretches that had other sources do not count."""
    epochs = [0.0] * len(corpus.sources)
    numbers = {source.entry: number for number, source in enumerate(corpus.sources)}
    for stretch in recipe.stretches:
        entries = [entry for _, entry in stretch.config.data.training]
        if stretch.first <= recipe.config.train.steps and set(entries) <= numbers.keys():
            own = (
                list(range(len(entries)))
                if entries == [each.entry for each in corpus.sources]
                else [numbers[entry] for entry in entries]
            )
            loader = replace(loader_for(stretch, corpus), sources=[corpus.sources[number] for number in own])
            last = min(stretch.last, recipe.config.train.steps)
            for number, tokens in zip(own, loader.planned_tokens(last, stretch.config.train.seq_len), strict=True):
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
