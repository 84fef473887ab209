"""Cuts token files into samples, and holds some out for validation."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from typing import Any

import torch

from attnres_parallel.errors import require
from attnres_train.config.schema import Config
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.token_file import TokenFile


class Samples:
    """Consecutive windows over spans of files. A window's last label is the next window's first token."""

    def __init__(self, spans: Sequence[tuple[TokenFile, range]], length: int, marks_documents: bool) -> None:
        self._spans, self._length, self._marks_documents = spans, length, marks_documents
        for file, span in spans:
            require(
                len(span) > length,
                f"{file.prefix}.bin has {file.tokens} tokens: too few for a sample of train.seq_len={length} "
                "in each split that it serves. Add text, or lower train.seq_len or data.val_fraction.",
            )
        self._firsts = [0, *accumulate((len(span) - 1) // length for _, span in spans)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def batch(self, indices: Sequence[int | None]) -> Batch:
        """`None` gives a row of padding that is not scored."""
        windows = torch.full((len(indices), self._length + 1), UNSCORED)
        starts = torch.zeros(len(indices), self._length, dtype=torch.bool)
        for row, index in enumerate(indices):
            if index is not None:
                number = bisect_right(self._firsts, index) - 1
                file, span = self._spans[number]
                start = span.start + (index - self._firsts[number]) * self._length
                windows[row] = torch.from_numpy(file.read(start, self._length + 1))
                if self._marks_documents:
                    starts[row, [token - start for token in file.document_starts(start, start + self._length)]] = True
        return Batch(windows[:, :-1].clamp(min=0), windows[:, 1:].contiguous(), starts)


class Corpus:
    def __init__(self, config: Config) -> None:
        data, length = config.data, config.train.seq_len
        self._files = [TokenFile(prefix, config.model.vocab_size) for prefix in data.paths]
        held_out = [TokenFile(prefix, config.model.vocab_size) for prefix in data.val_paths]
        _require_one_vocabulary([*self._files, *held_out])

        self.fingerprints = {file.prefix: file.fingerprint for file in [*self._files, *held_out]}

        training, validation = [], [(file, range(file.tokens)) for file in held_out]
        for file in self._files:
            end = file.tokens
            if data.val_fraction and not held_out:
                end = max(0, end - max(math.ceil(data.val_fraction * end), length + 1))
                validation.append((file, range(end, file.tokens)))
            training.append((file, range(end)))
        self._training_tokens = [len(span) for _, span in training]
        self.training = Samples(training, length, data.separate_documents)
        self.validation = Samples(validation, length, data.separate_documents)

    def description(self) -> list[dict[str, Any]]:
        """For checkpoints: what was trained on, and with which tokenizer."""
        return [
            {
                "prefix": file.prefix,
                "fingerprint": file.fingerprint,
                "training_tokens": tokens,
                "metadata": asdict(file.metadata) if file.metadata else None,
            }
            for file, tokens in zip(self._files, self._training_tokens, strict=True)
        ]


def _require_one_vocabulary(files: Sequence[TokenFile]) -> None:
    # By size and end mark, not by name: one tokenizer can be reached under several.
    described = [(file.prefix, file.metadata) for file in files if file.metadata]
    for (one, first), (other, second) in pairwise(described):
        require(
            (first.vocab_size, first.eod_id) == (second.vocab_size, second.eod_id),
            f"{one} was prepared with the tokenizer {first.tokenizer}, but {other} with {second.tokenizer}. "
            "Prepare all data with the same one.",
        )
