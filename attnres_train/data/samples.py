"""Cuts spans of token files into samples."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.nn.functional import pad

from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.token_file import TokenFile


class Samples:
    """The samples of several files, end to end. A file with a loss mask is packed, and any other cut evenly."""

    def __init__(self, spans: Sequence[tuple[TokenFile, range]], length: int, marks_documents: bool) -> None:
        self.spans = spans
        self.length = length
        self._parts = [
            _Packed(file, span, length) if file.mask else _Windows(file, span, length, marks_documents)
            for file, span in spans
        ]
        self._firsts = [0, *accumulate(part.count for part in self._parts)]
        self.tokens = sum(len(span) for _, span in spans)
        self.cut_documents = sum(part.cut_documents for part in self._parts if isinstance(part, _Packed))

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, index: int | None) -> Batch:
        """One sequence. `None` gives padding that is not scored."""
        if index is None:
            zeros = torch.zeros(1, self.length, dtype=torch.int64)
            return Batch(zeros, zeros + UNSCORED, zeros.bool())
        number = bisect_right(self._firsts, index) - 1
        return Batch(*(row[None] for row in self._parts[number].read(index - self._firsts[number])))


class _Windows:
    """Consecutive windows. A window's last label is the next window's first token."""

    def __init__(self, file: TokenFile, span: range, length: int, marks_documents: bool) -> None:
        self._file = file
        self._starts = span[:-length:length]
        self._marks_documents = marks_documents
        self.count = len(self._starts)

    def read(self, index: int) -> Batch:
        start, length = self._starts[index], self._starts.step
        window = torch.from_numpy(self._file.read(start, length + 1))
        starts = torch.zeros(length, dtype=torch.bool)
        if self._marks_documents:
            starts[[token - start for token in self._file.document_starts(start, start + length)]] = True
        return Batch(window[:-1], window[1:], starts)


class _Packed:
    """As many whole documents as fit, in their order, and then padding. One that is too long loses its end.

    A document belongs to the span that has its last token.
    """

    def __init__(self, file: TokenFile, span: range, length: int) -> None:
        self._file = file
        self._length = length
        ends = file.document_ends()
        first, stop = ends.searchsorted([span.start, span.stop], "right")
        self._bounds = np.concatenate([[0], ends])[first : stop + 1]
        self.cut_documents = int((np.diff(self._bounds) > length + 1).sum())
        following = self._bounds.searchsorted(self._bounds + length + 1, "right") - 1
        firsts = [0]  # each sample's first document
        while firsts[-1] < len(self._bounds) - 1:
            firsts.append(max(firsts[-1] + 1, int(following[firsts[-1]])))
        documents = np.column_stack([firsts[:-1], firsts[1:]]).astype(int)  # each sample's first, and one past its last
        starts, stops = self._bounds[documents].T
        # A cut may take all that a document has to score.
        assert file.mask
        cut = np.flatnonzero(stops - starts > length + 1)
        unscored = [sample for sample in cut if not any(file.mask.read(int(starts[sample]) + 1, length))]
        self._documents = np.delete(documents, unscored, axis=0)
        self.count = len(self._documents)

    def read(self, index: int) -> Batch:
        assert self._file.mask
        first, stop = self._documents[index]
        bounds = self._bounds[first : stop + 1].tolist()
        count = min(bounds[-1] - bounds[0], self._length + 1)
        padding = 0, self._length + 1 - count
        window = pad(torch.from_numpy(self._file.read(bounds[0], count)), padding)
        is_scored = pad(torch.frombuffer(bytearray(self._file.mask.read(bounds[0], count)), dtype=torch.bool), padding)
        starts = torch.zeros_like(is_scored)
        starts[[bound - bounds[0] for bound in bounds if bound - bounds[0] <= self._length]] = True
        return Batch(window[:-1], window.where(is_scored & ~starts, UNSCORED)[1:], starts[:-1])
