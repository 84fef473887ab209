"""Checks of the data that one rank makes before a run first trains on it."""

import logging
from collections.abc import Collection

from attnres_parallel.runtime.errors import require
from attnres_train.data.config import DataConfig
from attnres_train.data.corpus import Corpus
from attnres_train.data.document_hashes import checkable, find_overlaps
from attnres_train.schema.recipe import Recipe
from attnres_train.training.sources import open_corpus

log = logging.getLogger(__name__)

_MOST_SHARED = 0.05  # of a validation set's documents. Text from the web has a few copies of almost anything


def check_new_run(recipe: Recipe, corpus: Corpus) -> None:
    """`corpus` is the first stage's. A later stage's sources are checked now, and not weeks into the run."""
    first, last = recipe.step_ranges[0].config, recipe.step_ranges[-1].config
    check_data(first.data, corpus)
    if (last.data.training, last.data.validation) != (first.data.training, first.data.validation):
        known = [source.key for source in corpus.sources] if last.data.validation == first.data.validation else []
        check_data(last.data, open_corpus(last, recipe), known)


def check_data(data: DataConfig, corpus: Corpus, known: Collection[str] = ()) -> None:
    """`known` are the keys of the sources that have been checked against this validation data."""
    training = [file for source in corpus.sources if source.key not in known for file in source.files]
    if not training:
        return
    templates = {
        file.metadata.chat_template: file.prefix
        for source in corpus.sources
        for file in source.files
        if file.metadata and file.metadata.chat_template
    }
    require(
        len(templates) <= 1 or data.allow_changes,
        f"The chats of {' and '.join(templates.values())} were written with different chat templates, and a model has "
        "one. Prepare them with the same, or set data.allow_changes=true to keep the last source's.",
    )
    if not data.validation:
        return

    held_out = {name: [file for file, _ in samples.spans] for name, samples in corpus.validation.items()}
    sets, checked = [checkable(files) for files in held_out.values()], checkable(training)
    if unchecked := len(training) + sum(map(len, held_out.values())) - len(checked) - sum(map(len, sets)):
        log.info(f"Data: {unchecked:,} large files have no .hashes, and are not searched for validation documents")
    for name, overlap in zip(held_out, find_overlaps(sets, checked), strict=True):
        found = (
            f"{overlap.share:.1%} of the documents of the validation set {name} (at least {overlap.documents:,}) are "
            f"also in the training data, as in {overlap.prefix}"
        )
        require(
            overlap.share <= _MOST_SHARED or data.allow_changes,
            f"{found}. Prepare the training data without them, or set data.allow_changes=true if that is meant.",
        )
        if overlap.documents:
            log.warning(f"warning: {found}.")
