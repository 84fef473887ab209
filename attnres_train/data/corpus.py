"""Groups token files into sources, and holds some of their tokens out for validation."""

import hashlib
import math
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate, combinations
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.data.config import DataConfig
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.paths import entries_by_key, find_prefixes
from attnres_train.data.position import DataPosition
from attnres_train.data.samples import Samples
from attnres_train.data.token_file import TokenFile

_PROBED_TOKENS = 2**22  # of one source. It decides the source's key, and so is part of the checkpoint format


@dataclass(frozen=True)
class Source:
    """One part of the training mixture."""

    name: str
    entry: str  # its prefix or pattern
    key: str  # follows from the tokens, so that the files may move
    files: list[TokenFile]
    samples: Samples
    first_length: int  # of the samples in the run's first stage

    @property
    def counter(self) -> str:
        """Its key in `DataPosition.drawn`. Samples of another length are counted apart."""
        return self.key if self.samples.length == self.first_length else f"{self.key}@{self.samples.length}"

    def used(self, position: DataPosition) -> tuple[int, float]:
        """The tokens that the run has drawn from it, and the epochs that these make."""
        tokens = 0
        for counter, count in position.drawn.items():
            key, _, length = counter.partition("@")
            tokens += count * int(length or self.first_length) * (key == self.key)
        return tokens, tokens / (len(self.samples) * self.samples.length)


class Corpus:
    """All of a run's data, opened and checked: its training sources and its validation sets."""

    def __init__(self, data: DataConfig, seq_len: int, vocab_size: int, lengths: Sequence[int]) -> None:
        """`lengths` are all that the run's samples ever have, the first stage's first."""
        self._data = data
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        _allow_many_open_files()
        opened = [(entry, self._open(key, entry)) for key, entry in entries_by_key(data)]
        training, validation = opened[: len(data.training)], opened[len(data.training) :]
        self.files = [file for _, files in training + validation for file in files]
        _require_one_tokenizer(self.files)
        # Links and copies are found by their content. Only files of one size need a look.
        sizes = Counter(file.tokens for file in self.files)
        identity = {file: file.probe(0) if sizes[file.tokens] > 1 else file.prefix for file in self.files}
        trained_on = {identity[file]: file.prefix for _, files in training for file in files}
        for file in (file for _, files in validation for file in files):
            require(
                identity[file] not in trained_on,
                f"{file.prefix} is in both the validation data and the training data, there as "
                f"{trained_on.get(identity[file])}. Take it out of one.",
            )
        self.fingerprints = {entry: _fingerprint(files) for entry, files in training + validation}
        held_out = {entry: self._samples(entry, _spans(files, 0, _tokens(files))) for entry, files in validation}
        ends = {entry: _tokens(files) for entry, files in training}
        if data.val_fraction and not validation:
            for entry, files in training:
                # Enough for a sample, even if the boundary between two files cuts through the held-out part.
                least = (max(lengths) + 1) * min(2, len(files))
                ends[entry] = max(0, _tokens(files) - max(math.ceil(data.val_fraction * _tokens(files)), least))
                held_out[entry] = self._samples(entry, _spans(files, ends[entry], _tokens(files)))
        # Sources may share a file. What one of them holds out is always that file's end, and none may train on it.
        limits: dict[str, int] = {}
        for file, span in (each for samples in held_out.values() for each in samples.spans if each[1]):
            limits[identity[file]] = min(span.start, limits.get(identity[file], span.start))
        self.sources: list[Source] = []
        for (name, _), (entry, files) in zip(data.training, training, strict=True):
            spans = [(file, span[: limits.get(identity[file])]) for file, span in _spans(files, 0, ends[entry])]
            samples = self._samples(entry, spans)
            fingerprint = f"{self.fingerprints[entry]}-{samples.tokens}"
            twins = sum(source.key.startswith(f"{fingerprint}-") for source in self.sources)
            key = f"{fingerprint}-{twins}"
            self.sources.append(Source(name, entry, key, files, samples, lengths[0]))
        # Validation losses can be compared only if this number is the same.
        covered = sorted(self.fingerprints[entry] for entry in held_out), 0 if validation else data.val_fraction
        self.validation_id = int(hashlib.sha256(repr(covered).encode()).hexdigest()[:12], 16)
        names = {entry: name for name, entry in reversed(data.validation or data.training)}
        self.validation = {names[entry]: samples for entry, samples in held_out.items()}

    @property
    def tokenizer(self) -> TokenizerIdentity | None:
        return next((file.metadata.identity for file in self.files if file.metadata), None)

    def description(self) -> list[dict[str, Any]]:
        """For checkpoints: what was trained on, and with which tokenizer."""
        return [
            {
                "entry": source.entry,
                "key": source.key,
                "metadata": [asdict(file.metadata) if file.metadata else None for file in source.files],
            }
            for source in self.sources
        ]

    def _open(self, key: str, entry: str) -> list[TokenFile]:
        prefixes = find_prefixes(key, entry)
        return [TokenFile(prefix, self._vocab_size, _PROBED_TOKENS // len(prefixes)) for prefix in prefixes]

    def _samples(self, entry: str, spans: list[tuple[TokenFile, range]]) -> Samples:
        samples = Samples(spans, self._seq_len, self._data.separate_documents)
        require(
            len(samples) or not samples.cut_documents,
            f"No document of {entry} has its answer within train.seq_len={self._seq_len} tokens. Raise it.",
        )
        require(
            len(samples),
            f"{entry}.bin has {_tokens([file for file, _ in spans])} tokens: too few for a sample of train.seq_len="
            f"{self._seq_len} in each split that it serves. Add text, or lower train.seq_len or data.val_fraction.",
        )
        return samples


def same_tokens(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two sources as `Corpus.description` gives them."""
    # The key comes from a sample of the tokens. Prepared data also has a checksum of them all.
    pairs = zip(one["metadata"], other["metadata"], strict=True)
    return bool(one["key"] == other["key"]) and all(a["checksum"] == b["checksum"] for a, b in pairs if a and b)


def _spans(files: list[TokenFile], start: int, stop: int) -> list[tuple[TokenFile, range]]:
    """Each file's part of a range of their tokens laid end to end."""
    firsts = accumulate((file.tokens for file in files), initial=0)
    return [
        (file, range(max(0, start - first), min(file.tokens, stop - first)))
        for file, first in zip(files, firsts, strict=False)
    ]


def _tokens(files: list[TokenFile]) -> int:
    return sum(file.tokens for file in files)


def _fingerprint(files: list[TokenFile]) -> str:
    return hashlib.sha256("".join(file.fingerprint for file in files).encode()).hexdigest()[:16]


def _allow_many_open_files() -> None:
    """Each token file keeps two descriptors, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _require_one_tokenizer(files: Sequence[TokenFile]) -> None:
    prefixes = {file.metadata.identity: file.prefix for file in files if file.metadata}
    for first, second in combinations(prefixes, 2):
        difference = first.difference(second)
        require(
            not difference,
            f"{prefixes[first]} was prepared with the tokenizer {first.name}, but {prefixes[second]} with "
            f"{second.name}: {difference}. Prepare all data with the same one.",
        )
