"""Cuts spans of token files into samples."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.token_file import TokenFile


class Piece(NamedTuple):
    """Consecutive tokens of one file: a document with answers, or any run of inputs."""

    part: int  # the number of its `Windows` or `Packed`
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Samples:
    """The samples of several files, end to end. Documents with answers are packed, and plain text is cut evenly."""

    def __init__(
        self, spans: Sequence[tuple[TokenFile, range]], length: int, marks_documents: bool, may_pad: bool = False
    ) -> None:
        """With `may_pad`, a span of text that is too short for a sample gives a padded one."""
        self.spans = spans
        self.length = length
        self._marks_documents = marks_documents
        kinds = [(file, *part) for file, span in spans for part in file.by_kind(span)]
        self._files = [file for file, _, _ in kinds]
        self.parts = [
            Packed(file, span, length) if has_answers else Windows(span, length, may_pad)
            for file, span, has_answers in kinds
        ]
        if marks_documents:
            for file in self._files:
                file.check_documents()
        self._firsts = [0, *accumulate(part.count for part in self.parts)]
        self.tokens = sum(len(span) for _, span in spans)
        self.cut_documents = sum(part.cut_documents for part in self.parts if isinstance(part, Packed))

    def __len__(self) -> int:
        return self._firsts[-1]

    def pieces(self, index: int) -> list[Piece]:
        part = bisect_right(self._firsts, index) - 1
        return [Piece(part, *ends) for ends in pairwise(self.parts[part].bounds(index - self._firsts[part]))]

    def find(self, piece: Piece) -> tuple[int, int, int] | None:
        """The sample that has the piece's start, the tokens or documents before it there, and where that run ends."""
        found = self.parts[piece.part].find(piece.start)
        return found and (self._firsts[piece.part] + found[0], found[1], found[2])

    def is_document(self, piece: Piece) -> bool:
        return isinstance(self.parts[piece.part], Packed)

    def scores_within(self, document: Piece, length: int) -> bool:
        return _scores_within(self._files[document.part], document.start, length)

    def read(self, sample: int | Sequence[Piece] | None) -> Batch:
        """One sequence, by its number or from pieces of one kind. `None` gives padding that is not scored."""
        if sample is None:
            zeros = torch.zeros(1, self.length, dtype=torch.int64)
            return Batch(zeros, zeros + UNSCORED, zeros.bool())
        pieces = self.pieces(sample) if isinstance(sample, int) else sample
        row = self._read_documents(pieces) if self.is_document(pieces[0]) else self._read_text(pieces)
        return Batch(*(values[None] for values in row))

    def _read_text(self, pieces: Sequence[Piece]) -> Batch:
        """A piece's last label is the token that follows it in its file."""
        rows: list[Batch] = []
        for part, start, stop in _merged(pieces):
            file = self._files[part]
            window = torch.from_numpy(file.read(start, stop - start + 1))
            starts = torch.zeros(stop - start, dtype=torch.bool)
            if self._marks_documents:
                starts[[token - start for token in file.document_starts(start, stop)]] = True
                starts[0] |= bool(rows)
            rows.append(Batch(window[:-1], window[1:], starts))
        tokens, labels, starts = map(torch.cat, zip(*rows, strict=True))
        padding = 0, self.length - len(tokens)
        return Batch(pad(tokens, padding), pad(labels, padding, value=UNSCORED), pad(starts, padding))

    def _read_documents(self, pieces: Sequence[Piece]) -> Batch:
        """Whole documents, and then padding. One that is too long loses its end."""
        window = torch.zeros(self.length + 1, dtype=torch.int64)
        is_scored = torch.zeros_like(window, dtype=torch.bool)
        filled = 0
        for part, start, stop in _merged(pieces):
            file = self._files[part]
            assert file.mask
            count = min(stop - start, len(window) - filled)
            window[filled : filled + count] = torch.from_numpy(file.read(start, count))
            is_scored[filled : filled + count] = torch.frombuffer(
                bytearray(file.mask.read(start, count)), dtype=torch.bool
            )
            filled += count
        starts = torch.zeros_like(is_scored)
        starts[[at for at in accumulate((piece.size for piece in pieces), initial=0) if at <= self.length]] = True
        return Batch(window[:-1], window.where(is_scored & ~starts, UNSCORED)[1:], starts[:-1])


class Windows:
    """Consecutive windows. A window's last label is the next window's first token."""

    def __init__(self, span: range, length: int, may_pad: bool) -> None:
        self._inputs = span[:-1]
        self._length = length
        self.count = len(self._inputs) // length or int(may_pad and bool(self._inputs))

    def bounds(self, index: int) -> list[int]:
        window = self._inputs[index * self._length :][: self._length]
        return [window.start, window.stop]

    def find(self, token: int) -> tuple[int, int, int] | None:
        index, within = divmod(token - self._inputs.start, self._length)
        return (index, within, token - within + self._length) if index < self.count else None

    def rest(self) -> range:
        """The inputs that no window has."""
        return self._inputs[self.count * self._length :]


class Packed:
    """As many whole documents as fit, in their order. A document belongs to the span that has its last token."""

    def __init__(self, file: TokenFile, span: range, length: int) -> None:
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
        cut = np.flatnonzero(stops - starts > length + 1)
        unscored = [sample for sample in cut if not _scores_within(file, int(starts[sample]), length)]
        self._documents = np.delete(documents, unscored, axis=0)
        self._first_documents = self._documents[:, 0].copy()
        self.count = len(self._documents)

    def bounds(self, index: int) -> list[int]:
        first, stop = self._documents[index]
        return list(map(int, self._bounds[first : stop + 1]))

    def find(self, token: int) -> tuple[int, int, int] | None:
        document = int(self._bounds.searchsorted(token))
        index = int(self._first_documents.searchsorted(document, "right")) - 1
        if index < 0 or document >= self._documents[index, 1]:
            return None
        return index, document - int(self._first_documents[index]), int(self._bounds[document + 1])

    def rest(self) -> range:
        return range(0)


def _scores_within(file: TokenFile, start: int, length: int) -> bool:
    """A cut may take all that a document has to score."""
    assert file.mask
    return any(file.mask.read(start + 1, length))


def _merged(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbours become one read."""
    merged = list(pieces[:1])
    for piece in pieces[1:]:
        if (piece.part, piece.start) == (merged[-1].part, merged[-1].stop):
            merged[-1] = merged[-1]._replace(stop=piece.stop)
        else:
            merged.append(piece)
    return merged
