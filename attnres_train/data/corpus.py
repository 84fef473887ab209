"""Groups token files into sources, cuts them into samples, and holds some out for validation."""

import hashlib
import math
import resource
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.runtime.errors import require
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.config import DataConfig
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.paths import find_prefixes
from attnres_train.data.token_file import TokenFile

_PROBED_TOKENS = 2**22  # of one source. It decides the source's key, and so is part of the checkpoint format


class Samples:
    """Consecutive windows over spans of files. A window's last label is the next window's first token."""

    def __init__(self, spans: Sequence[tuple[TokenFile, range]], length: int, marks_documents: bool) -> None:
        self.spans = spans
        self._length = length
        self._marks_documents = marks_documents
        self._firsts = [0, *accumulate(max(0, len(span) - 1) // length for _, span in spans)]
        self.tokens = sum(len(span) for _, span in spans)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, index: int | None) -> Batch:
        """One sequence. `None` gives padding that is not scored."""
        window = torch.full((self._length + 1,), UNSCORED)
        starts = torch.zeros(self._length, dtype=torch.bool)
        if index is not None:
            number = bisect_right(self._firsts, index) - 1
            file, span = self.spans[number]
            start = span.start + (index - self._firsts[number]) * self._length
            window = torch.from_numpy(file.read(start, self._length + 1))
            if self._marks_documents:
                starts[[token - start for token in file.document_starts(start, start + self._length)]] = True
        return Batch(window[None, :-1].clamp(min=0), window[None, 1:], starts[None])


@dataclass(frozen=True)
class Source:
    """One part of the training mixture."""

    entry: str  # of `data.paths`
    key: str  # follows from the tokens, so that the files may move
    files: list[TokenFile]
    samples: Samples


class Corpus:
    """All of a run's data, opened and checked: its training sources and its validation sets."""

    def __init__(self, data: DataConfig, seq_len: int, vocab_size: int) -> None:
        self._data = data
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        _allow_many_open_files()
        training = [(entry, self._open("data.paths", entry)) for entry in data.paths]
        validation = [(entry, self._open("data.val_paths", entry)) for entry in data.val_paths]
        self.files = [file for _, files in training + validation for file in files]
        _require_one_tokenizer(self.files)
        # Links and copies are found by their content. Only files of one size need a look.
        sizes = Counter(file.tokens for file in self.files)
        identity = {file: file.probe(0) if sizes[file.tokens] > 1 else file.prefix for file in self.files}
        trained_on = {identity[file]: file.prefix for _, files in training for file in files}
        for file in (file for _, files in validation for file in files):
            require(
                identity[file] not in trained_on,
                f"{file.prefix} is in both data.val_paths and data.paths={list(data.paths)}, there as "
                f"{trained_on.get(identity[file])}. Take it out of one.",
            )
        self.fingerprints = {entry: _fingerprint(files) for entry, files in training + validation}
        held_out = {entry: self._samples(entry, _spans(files, 0, _tokens(files))) for entry, files in validation}
        ends = {entry: _tokens(files) for entry, files in training}
        if data.val_fraction and not validation:
            for entry, files in training:
                # Enough for a sample, even if the boundary between two files cuts through the held-out part.
                least = (seq_len + 1) * min(2, len(files))
                ends[entry] = max(0, _tokens(files) - max(math.ceil(data.val_fraction * _tokens(files)), least))
                held_out[entry] = self._samples(entry, _spans(files, ends[entry], _tokens(files)))
        # Sources may share a file. What one of them holds out is always that file's end, and none may train on it.
        limits: dict[str, int] = {}
        for file, span in (each for samples in held_out.values() for each in samples.spans if each[1]):
            limits[identity[file]] = min(span.start, limits.get(identity[file], span.start))
        self.sources: list[Source] = []
        for entry, files in training:
            spans = [(file, span[: limits.get(identity[file])]) for file, span in _spans(files, 0, ends[entry])]
            samples = self._samples(entry, spans)
            fingerprint = f"{self.fingerprints[entry]}-{samples.tokens}"
            twins = sum(source.key.startswith(f"{fingerprint}-") for source in self.sources)
            self.sources.append(Source(entry, f"{fingerprint}-{twins}", files, samples))
        # Validation losses can be compared only if this number is the same.
        covered = sorted(self.fingerprints[entry] for entry in held_out), 0 if validation else data.val_fraction
        self.validation_id = int(hashlib.sha256(repr(covered).encode()).hexdigest()[:12], 16)
        names = Counter(Path(entry).name for entry in held_out)
        self.validation = {
            Path(entry).name if names[Path(entry).name] == 1 else entry: samples for entry, samples in held_out.items()
        }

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
