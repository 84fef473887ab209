"""Groups token files into sources, cuts them into samples, and holds some out for validation."""

import hashlib
import math
import resource
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.runtime.errors import require
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.config import DataConfig
from attnres_train.data.paths import find_prefixes
from attnres_train.data.token_file import TokenFile

_PROBED_TOKENS = 2**22  # of one source. It decides the source's key, and so is part of the checkpoint format


class Samples:
    """Consecutive windows over spans of files. A window's last label is the next window's first token."""

    def __init__(self, spans: Sequence[tuple[TokenFile, range]], length: int, marks_documents: bool) -> None:
        self._spans = spans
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
            file, span = self._spans[number]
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
        _require_one_vocabulary([file for _, files in training + validation for file in files])
        trained_on = {Path(f"{file.prefix}.bin").resolve() for _, files in training for file in files}
        for file in (file for _, files in validation for file in files):
            require(
                Path(f"{file.prefix}.bin").resolve() not in trained_on,
                f"{file.prefix} is in both data.val_paths and data.paths={list(data.paths)}. Take it out of one.",
            )
        self.fingerprints = {entry: _fingerprint(files) for entry, files in training + validation}

        held_out = {entry: self._cut(entry, files, 0, _tokens(files)) for entry, files in validation}
        self.sources: list[Source] = []
        for entry, files in training:
            end = tokens = _tokens(files)
            if data.val_fraction and not validation:
                # Enough for a sample, even if the boundary between two files cuts through the held-out part.
                least = (seq_len + 1) * min(2, len(files))
                end = max(0, tokens - max(math.ceil(data.val_fraction * tokens), least))
                held_out[entry] = self._cut(entry, files, end, tokens)
            fingerprint = f"{self.fingerprints[entry]}-{end}"
            twins = sum(source.key.startswith(f"{fingerprint}-") for source in self.sources)
            self.sources.append(Source(entry, f"{fingerprint}-{twins}", files, self._cut(entry, files, 0, end)))

        names = Counter(Path(entry).name for entry in held_out)
        self.validation = {
            Path(entry).name if names[Path(entry).name] == 1 else entry: samples for entry, samples in held_out.items()
        }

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

    def _cut(self, entry: str, files: list[TokenFile], start: int, stop: int) -> Samples:
        """From a range of the files' tokens laid end to end. No sample spans two files."""
        length = self._seq_len
        firsts = accumulate((file.tokens for file in files), initial=0)
        spans = [
            (file, range(max(0, start - first), min(file.tokens, stop - first)))
            for file, first in zip(files, firsts, strict=False)
        ]
        samples = Samples(spans, length, self._data.separate_documents)
        require(
            len(samples),
            f"{entry}.bin has {_tokens(files)} tokens: too few for a sample of train.seq_len={length} in each split "
            "that it serves. Add text, or lower train.seq_len or data.val_fraction.",
        )
        return samples


def same_tokens(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two sources as `Corpus.description` gives them."""
    # The key comes from a sample of the tokens. Prepared data also has a checksum of them all.
    pairs = zip(one["metadata"], other["metadata"], strict=True)
    return bool(one["key"] == other["key"]) and all(a["checksum"] == b["checksum"] for a, b in pairs if a and b)


def _tokens(files: list[TokenFile]) -> int:
    return sum(file.tokens for file in files)


def _fingerprint(files: list[TokenFile]) -> str:
    return hashlib.sha256("".join(file.fingerprint for file in files).encode()).hexdigest()[:16]


def _allow_many_open_files() -> None:
    """Each token file keeps three descriptors, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _require_one_vocabulary(files: Sequence[TokenFile]) -> None:
    # By size and end mark, not by name: one tokenizer can be reached under several.
    described = [(file.prefix, file.metadata) for file in files if file.metadata]
    for (one, first), (other, second) in pairwise(described):
        require(
            (first.vocab_size, first.eod_id) == (second.vocab_size, second.eod_id),
            f"{one} was prepared with the tokenizer {first.tokenizer}, but {other} with {second.tokenizer}. "
            "Prepare all data with the same one.",
        )
