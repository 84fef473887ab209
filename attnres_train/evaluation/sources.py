"""Which tokens `attnres eval` scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.trained import Trained
from attnres_train.config.typed import FrozenDict
from attnres_train.data.corpus import same_tokens
from attnres_train.data.metadata import read_metadata
from attnres_train.data.paths import find_prefixes
from attnres_train.data.samples import Samples
from attnres_train.data.token_file import TokenFile
from attnres_train.training.sources import open_corpus


@dataclass(frozen=True)
class Selection:
    """The samples of one source that are scored."""

    name: str
    parts: list[Samples]  # as if laid end to end; their samples may differ in length
    limit: int | None
    tokens: int  # of the whole source: its weight in the mean, as in training's val_loss

    def __len__(self) -> int:
        return min(self._samples, self.limit or self._samples)

    def sample(self, number: int) -> tuple[Samples, int]:
        """They are spread evenly over the source, as training's are."""
        index = number * self._samples // len(self)
        for part in self.parts:
            if index < len(part):
                return part, index
            index -= len(part)
        raise IndexError(number)

    @property
    def _samples(self) -> int:
        return sum(map(len, self.parts))


def held_out(trained: Trained, limit: int | None) -> list[Selection]:
    """Without a limit, the very samples that gave the run's val_loss."""
    config = trained.config
    way_out = "name prepared data with --data PREFIX"
    data = config.data
    require(data.validation or data.val_fraction, f"{trained.path} names no held-out data. Please {way_out}.")
    if data.validation:  # the training data need not be here
        config = replace(config, data=replace(data, paths=(), sources=FrozenDict(), weights=None, phases=()))
    try:
        corpus = open_corpus(config, trained.recipe, trained.manifest.progress.splits)
    except InputError as error:
        raise InputError(
            f"Cannot open the run's held-out data: {error}\nOr work in the folder that training ran in, or {way_out}."
        ) from None
    for now, then in zip(corpus.description(), trained.manifest.data, strict=False):
        require(
            same_tokens(now, then),
            f"{now['entry']}.bin has changed since {trained.path} was trained on it, so its end may not be held out. "
            f"Restore it, or {way_out}.",
        )
    for _, entry in data.validation:
        _require_same_tokenizer(trained, find_prefixes("data.val_paths", entry))
    require(corpus.validation, f"{trained.path} has been trained on all of its data. Please {way_out}.")
    limit = limit or config.eval.samples_each(len(corpus.validation), config.train)
    return [Selection(name, [samples], limit, samples.tokens) for name, samples in corpus.validation.items()]


def whole_files(trained: Trained, entries: Sequence[str], length: int, limit: int | None) -> list[Selection]:
    """Every token but each file's first, in windows of `length` and a shorter last one; or a masked file's answers."""
    selections = []
    separate = bool(trained.config.data.separate_documents)
    for entry in dict.fromkeys(entries):
        prefixes = find_prefixes("--data", entry)
        parts = []
        _require_same_tokenizer(trained, prefixes)  # first: a file's own check would advise a larger model
        files = [TokenFile(prefix, trained.config.model.vocab_size) for prefix in prefixes]
        for file in files:
            parts.append(Samples([(file, range(file.tokens))], length, separate))
            if not file.mask and (rest := (file.tokens - 1) % length):
                parts.append(Samples([(file, range(file.tokens - rest - 1, file.tokens))], rest, separate))
        selections.append(Selection(entry, parts, limit, sum(file.tokens - 1 for file in files)))
        require(len(selections[-1]), f"--data {entry} has too few tokens to predict one. Prepare more text.")
    return selections


def _require_same_tokenizer(trained: Trained, prefixes: Sequence[str]) -> None:
    for prefix, known in product(prefixes, trained.tokenizers):
        if (prepared := read_metadata(prefix)) and (difference := prepared.identity.difference(known)):
            raise InputError(
                f"{prefix} was prepared with the tokenizer {prepared.tokenizer}, but {trained.path} was trained with "
                f"{known.name}: {difference}. Prepare it again with that --tokenizer."
            )
