"""Which samples one data-parallel rank gets."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch

from attnres_train.data.batch import Batch
from attnres_train.data.config import DataConfig
from attnres_train.data.corpus import Source
from attnres_train.data.order import source_at
from attnres_train.data.position import DataPosition
from attnres_train.data.samples import Piece, Samples
from attnres_train.data.tape import Cursor, block_and_grain
from attnres_train.files.remote import is_url

_REQUESTS = 16  # at a time, to object storage


def rows_of(data_rank: int, data_ranks: int, global_batch: int) -> range:
    """This rank's rows of a global batch."""
    rows = global_batch // data_ranks
    return range(data_rank * rows, (data_rank + 1) * rows)


class LoadedBatch(NamedTuple):
    """A rank's part of one step's data."""

    batch: Batch
    position: DataPosition  # after the step
    sources: list[int]  # of each row
    mixture: dict[str, float]  # each source's share of the whole global batch, by its key


class _Draw(NamedTuple):
    """One row of a global batch: the number of its source, and how to find its tokens there."""

    source: int
    pieces: Callable[[], list[Piece]]


@dataclass(frozen=True)
class Loader:
    """Draws each step's samples from the sources, in an order that follows from the seed.

    It serves steps of one size, of which `first_step` follows `tokens_before` tokens.
    """

    sources: Sequence[Source]
    config: DataConfig
    global_batch: int
    seed: int
    first_step: int = 1
    tokens_before: int = 0
    length: int = 0  # of a sample; by default as the sources were opened
    later: Sequence[tuple[int, DataConfig]] = ()  # the length and the mixture of each stage that is to come
    loader_at: Callable[[int], "Loader"] | None = None  # of a later step, which may have another batch or mixture

    def batches(self, rows: range, step: int, position: DataPosition) -> Generator[LoadedBatch, None, None]:
        """Endless, from `step` on. It reads one step ahead, to hide a slow disk."""
        is_remote = any(is_url(source.entry) for source in self.sources)
        with ThreadPoolExecutor(_REQUESTS) as requests, ThreadPoolExecutor(1) as reader:
            read = partial(self._read, requests.map if is_remote else map, rows)
            upcoming = reader.submit(read, step, position)
            for next_step in count(step + 1):
                drawn = upcoming.result()
                upcoming = reader.submit(read, next_step, drawn.position)
                yield drawn

    def planned_tokens(self, last_step: int) -> list[float]:
        """What each source gives up to that step."""
        parts = [
            [len(samples) * self._length * share for share in shares]
            for samples, shares in self._mixtures(self.first_step, last_step)
        ]
        return list(map(sum, zip(*parts, strict=True)))

    def cursor(self, number: int, position: DataPosition) -> Cursor:
        source = self.sources[number]
        orders = position.orders.get(source.key, [])
        return Cursor(source.tape, f"{self.seed}/{source.key}", self._length, self._plans[number], orders)

    @property
    def _length(self) -> int:
        return self.length or self.sources[0].samples.length

    @cached_property
    def _plans(self) -> list[tuple[int, int]]:
        later = [(length, data.drawn_sources()) for length, data in self.later]
        return [
            block_and_grain([self._length, *(length for length, drawn in later if number in drawn)])
            for number in range(len(self.sources))
        ]

    def _read(
        self, mapping: Callable[..., Iterator[Batch]], rows: range, step: int, position: DataPosition
    ) -> LoadedBatch:
        def sample(draw: _Draw) -> Batch:
            return self.sources[draw.source].samples.read(draw.pieces())

        for first, last in self.config.skip_steps:
            if first == step:
                for skipped in range(first, last + 1):
                    _, position = (self.loader_at(skipped) if self.loader_at else self)._draw(skipped, position)
                position = replace(position, skipped=[*position.skipped, [first, last]])
        draws, after = self._draw(step, position)
        local_draws = draws[rows.start : rows.stop]
        counts = Counter(draw.source for draw in draws)
        mixture = {self.sources[number].key: count / len(draws) for number, count in counts.items()}
        return LoadedBatch(_join(mapping(sample, local_draws)), after, [draw.source for draw in local_draws], mixture)

    def _mixtures(self, first_step: int, last_step: int) -> Iterator[tuple[range, list[float]]]:
        """The runs of samples of those steps that have one mixture each, and the sources' shares in it.

        A phase in tokens begins at its very sample, so that the order does not depend on the batch size.
        """
        first, stop = ((step - self.first_step) * self.global_batch for step in (first_step, last_step + 1))
        starts = [
            (phase.first_step - self.first_step) * self.global_batch
            if phase.first_step
            else -((self.tokens_before - (phase.after_tokens or 0)) // self._length)
            for phase in self.config.phases
        ]
        for start, end in pairwise(sorted({first, stop, *(start for start in starts if first < start < stop)})):
            step, tokens = self.first_step + start // self.global_batch, self.tokens_before + start * self._length
            weights = self.config.weights_at(step, tokens) or [len(source.samples) for source in self.sources]
            total = sum(weights)
            yield range(start, end), [weight / total for weight in weights]

    def _draw(self, step: int, position: DataPosition) -> tuple[list[_Draw], DataPosition]:
        """Each row of the global batch, and the position after them."""
        cursors: dict[int, Cursor] = {}
        draws: list[_Draw] = []
        for samples, shares in self._mixtures(step, step):
            bounds = list(accumulate(shares))
            for _ in samples:
                number = source_at(position.samples + len(draws), bounds)
                if number not in cursors:
                    cursors[number] = self.cursor(number, position)
                draws.append(_Draw(number, cursors[number].draw()))
        tokens, orders = dict(position.tokens), dict(position.orders)
        for number, rows in Counter(draw.source for draw in draws).items():
            key = self.sources[number].key
            tokens[key] = tokens.get(key, 0) + rows * self._length
            orders[key] = cursors[number].orders
        by_key = {source.key: share for source, share in zip(self.sources, shares, strict=True)}
        return draws, DataPosition(position.samples + len(draws), tokens, orders, by_key, position.skipped)


def validation_batches(samples: Samples, most: int, global_batch: int, rows: range) -> list[Batch]:
    """The same samples every time, spread over all that is held out. The last batch may be padded."""
    used = min(len(samples), most)
    return [
        _join(samples.read((first + row) * len(samples) // used if first + row < used else None) for row in rows)
        for first in range(0, used, global_batch)
    ]


def _join(sequences: Iterable[Batch]) -> Batch:
    return Batch(*(torch.cat(parts) for parts in zip(*sequences, strict=True)))
