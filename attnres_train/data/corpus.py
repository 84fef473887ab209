"""Groups token files into sources, and holds some of their tokens out for validation."""

import hashlib
import math
import resource
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate, combinations
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.data.config import DataConfig
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.paths import entries_by_key, find_prefixes
from attnres_train.data.position import DataPosition, Split, Splits, joined_splits
from attnres_train.data.samples import Samples
from attnres_train.data.tape import Tape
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
    _tapes: dict[tuple[int, int], Tape] = field(default_factory=dict, compare=False)

    def tape(self, block: int, grain: int) -> Tape:
        if (block, grain) not in self._tapes:
            blocks = self.samples if block == self.samples.length else Samples(self.samples.spans, block, False)
            self._tapes[block, grain] = Tape(blocks, grain)
        return self._tapes[block, grain]

    def used(self, position: DataPosition) -> tuple[int, float]:
        """The tokens that the run has drawn from it, and the epochs that these make."""
        tokens = position.tokens.get(self.key, 0)
        return tokens, tokens / (len(self.samples) * self.samples.length)


class Corpus:
    """All of a run's data, opened and checked: its training sources and its validation sets."""

    def __init__(
        self, data: DataConfig, seq_len: int, vocab_size: int, lengths: Sequence[int], past: Splits | None = None
    ) -> None:
        """`lengths` are those planned for the run's samples. `past` is how the model has used files so far.

        Nothing that it has been trained on is validated on, and nothing that it has held out is trained on.
        """
        self.lengths = lengths
        self._data = data
        self._past = past or {}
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
        held_out = {entry: self._validation_set(entry, files) for entry, files in validation}
        ends = {entry: _tokens(files) for entry, files in training}
        self.unvalidated: list[str] = []  # the sources whose ends have been trained on
        if data.val_fraction and not validation:
            for entry, files in training:
                if found := self._held_out_end(entry, files, max(lengths)):
                    ends[entry], held_out[entry] = found
                else:
                    self.unvalidated.append(entry)
        # Sources may share a file. What one of them holds out is always that file's end, and none may train on it.
        limits: dict[str, int] = {}
        for file, span in (span for samples in held_out.values() for span in samples.spans if span[1]):
            limits[identity[file]] = min(span.start, limits.get(identity[file], span.start))
        self.sources: list[Source] = []
        for (name, _), (entry, files) in zip(data.training, training, strict=True):
            spans = [(file, span[: limits.get(identity[file])]) for file, span in _spans(files, 0, ends[entry])]
            samples = self._samples(entry, self._without_held_out(entry, spans))
            fingerprint = f"{self.fingerprints[entry]}-{samples.tokens}"
            twins = sum(source.key.startswith(f"{fingerprint}-") for source in self.sources)
            self.sources.append(Source(name, entry, f"{fingerprint}-{twins}", files, samples))
        names = {entry: name for name, entry in reversed(data.validation or data.training)}
        self.validation = {names[entry]: samples for entry, samples in held_out.items()}
        self._held_out = held_out

    @property
    def validation_id(self) -> int:
        """A hash of the held-out tokens. Where the keys alone decide those, it is the `val_set` of release 0.2."""
        fraction = 0 if self._data.validation else self._data.val_fraction
        names = []
        for entry, samples in self._held_out.items():
            total = _tokens([file for file, _ in samples.spans])
            is_usual = samples.tokens == (math.ceil(fraction * total) if fraction else total)
            names.append(self.fingerprints[entry] + ("" if is_usual else str([len(span) for _, span in samples.spans])))
        return short_hash((sorted(names), fraction))

    @cached_property
    def identities(self) -> dict[TokenFile, str]:
        return {file: file_identity(file) for file in self.files}

    def splits(self, drawn: Collection[str]) -> Splits:
        """The past together with this run, which has drawn from the sources of those keys."""
        used = [
            {self.identities[file]: Split(len(span), file.tokens) for file, span in source.samples.spans}
            for source in self.sources
            if source.key in drawn
        ]
        held_out = [
            {self.identities[file]: Split(0, span.start) for file, span in samples.spans if span}
            for samples in self.validation.values()
        ]
        return joined_splits(self._past, *used, *held_out)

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

    def _past_of(self, file: TokenFile) -> Split:
        unused = Split(0, file.tokens)
        return self._past.get(self.identities[file], unused) if self._past else unused

    def _validation_set(self, entry: str, files: list[TokenFile]) -> Samples:
        for file in files:
            require(
                self._data.allow_changes or not self._past_of(file).trained,
                f"{file.prefix} is validation data, but these weights have been trained on it. Validate on other data, "
                "or set data.allow_changes=true if that is meant.",
            )
        return self._samples(entry, _spans(files, 0, _tokens(files)))

    def _held_out_end(self, entry: str, files: list[TokenFile], longest: int) -> tuple[int, Samples] | None:
        """Where training on a source ends, and the samples after that. None if all of those have been trained on."""
        total = _tokens(files)
        inherited = 0
        for file in reversed(files):
            inherited += file.tokens - self._past_of(file).held
            if self._past_of(file).held:
                break
        # Enough for a sample, even if the boundary between two files cuts through the held-out part. A boundary
        # that an earlier run has drawn stays, and a sample that is longer than what lies behind it is padded.
        least = min((longest + 1) * min(2, len(files)), inherited or math.inf)
        end = max(0, total - max(math.ceil(self._data.val_fraction * total), int(least)))
        planned = _spans(files, end, total)
        spans = [(file, range(max(span.start, self._past_of(file).trained), span.stop)) for file, span in planned]
        if not inherited and spans == planned and self._seq_len <= longest:
            return end, self._samples(entry, spans)
        for may_pad in (False, True):
            if samples := Samples(spans, self._seq_len, bool(self._data.separate_documents), may_pad):
                return end, samples
        return None

    def _without_held_out(self, entry: str, spans: list[tuple[TokenFile, range]]) -> list[tuple[TokenFile, range]]:
        if any(self._past_of(file).held for file, _ in spans):
            return [(file, span[: self._past_of(file).held]) for file, span in spans]
        require(
            self._data.allow_changes,
            f"{entry} is training data, but has been held out from these weights so far. Train on other data, or set "
            "data.allow_changes=true if that is meant.",
        )
        return spans

    def _samples(self, entry: str, spans: list[tuple[TokenFile, range]]) -> Samples:
        samples = Samples(spans, self._seq_len, bool(self._data.separate_documents))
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


def file_identity(file: TokenFile) -> str:
    """The same wherever the file lies, and whichever source has it. It is part of the checkpoint format."""
    count = min(file.tokens, 256)
    parts = (file.read((file.tokens - count) * half // 2, count).tolist() for half in range(3))
    return f"{short_hash((file.tokens, *parts)):012x}"


def short_hash(value: object) -> int:
    """Of 48 bits, which a metric's float holds exactly."""
    return int(hashlib.sha256(repr(value).encode()).hexdigest()[:12], 16)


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
