"""Which samples one data-parallel rank gets."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch

from attnres_train.data.batch import Batch
from attnres_train.data.config import DataConfig
from attnres_train.data.corpus import Source
from attnres_train.data.order import sample_at, source_at
from attnres_train.data.position import DataPosition
from attnres_train.data.samples import Samples
from attnres_train.files.remote import is_url

_REQUESTS = 16  # at a time, to object storage


def rows_of(data_rank: int, data_ranks: int, global_batch: int) -> range:
    """This rank's rows of a global batch."""
    rows = global_batch // data_ranks
    return range(data_rank * rows, (data_rank + 1) * rows)


class Drawn(NamedTuple):
    """A rank's part of one step's data."""

    batch: Batch
    position: DataPosition  # after the step
    sources: list[int]  # of each row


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

    def batches(self, rows: range, step: int, position: DataPosition) -> Generator[Drawn, None, None]:
        """Endless, from `step` on. It reads one step ahead, to hide a slow disk."""
        is_remote = any(is_url(source.entry) for source in self.sources)
        with ThreadPoolExecutor(_REQUESTS) as requests, ThreadPoolExecutor(1) as reader:
            read = partial(self._read, requests.map if is_remote else map, rows)
            upcoming = reader.submit(read, step, position)
            for next_step in count(step + 1):
                drawn = upcoming.result()
                upcoming = reader.submit(read, next_step, drawn.position)
                yield drawn

    def planned_tokens(self, last_step: int, length: int) -> list[float]:
        """What each source gives up to that step, in samples of this length."""
        samples = self.global_batch * (last_step - self.first_step + 1)
        starts = [
            (phase.first_step - self.first_step) * self.global_batch
            if phase.first_step
            else -((self.tokens_before - (phase.after_tokens or 0)) // length)
            for phase in self.config.phases
        ]
        bounds = sorted({0, samples, *(start for start in starts if 0 < start < samples)})
        parts = [
            [
                (stop - first) * length * share
                for share in self._shares_at(
                    self.first_step + first // self.global_batch, first % self.global_batch, length
                )
            ]
            for first, stop in pairwise(bounds)
        ]
        return list(map(sum, zip(*parts, strict=True)))

    def _read(self, mapping: Callable[..., Iterator[Batch]], rows: range, step: int, position: DataPosition) -> Drawn:
        def sample(number: int, nth: int) -> Batch:
            source = self.sources[number]
            return source.samples.read(sample_at(nth, len(source.samples), f"{self.seed}/{source.key}"))

        draws, after = self._draw(step, position)
        numbers, nths = zip(*draws[rows.start : rows.stop], strict=True)
        return Drawn(_join(mapping(sample, numbers, nths)), after, list(numbers))

    def _shares_at(self, step: int, row: int, length: int = 0) -> list[float]:
        """A phase in tokens begins at its very sample, so that the order does not depend on the batch size."""
        samples = (step - self.first_step) * self.global_batch + row
        tokens = self.tokens_before + samples * (length or self.sources[0].samples.length)
        weights = self.config.weights_at(step, tokens) or [len(source.samples) for source in self.sources]
        total = sum(weights)
        return [weight / total for weight in weights]

    def _draw(self, step: int, position: DataPosition) -> tuple[list[tuple[int, int]], DataPosition]:
        """For each row of the global batch, its source and how many samples that has given before."""
        shares = self._shares_at(step, 0)
        has_change = any(phase.after_tokens for phase in self.config.phases)
        windows = [[first, last] for first, last in self.config.skip_steps if first == step]
        first_kept = position.samples + self.global_batch * sum(last - first + 1 for first, last in windows)
        bounds = list(accumulate(shares))
        drawn = dict(position.drawn)
        draws = []
        for sample in range(position.samples, first_kept + self.global_batch):
            if has_change and sample > first_kept:
                bounds = list(accumulate(shares := self._shares_at(step, sample - first_kept)))
            number = source_at(sample, bounds)
            counter = self.sources[number].counter
            if sample >= first_kept:
                draws.append((number, drawn.get(counter, 0)))
            drawn[counter] = drawn.get(counter, 0) + 1
        by_key = {source.key: share for source, share in zip(self.sources, shares, strict=True)}
        return draws, DataPosition(first_kept + self.global_batch, drawn, by_key, position.skipped + windows)


def validation_batches(samples: Samples, most: int, global_batch: int, rows: range) -> list[Batch]:
    """The same samples every time, spread over all that is held out. The last batch may be padded."""
    used = min(len(samples), most)
    return [
        _join(samples.read((first + row) * len(samples) // used if first + row < used else None) for row in rows)
        for first in range(0, used, global_batch)
    ]


def _join(sequences: Iterable[Batch]) -> Batch:
    return Batch(*(torch.cat(parts) for parts in zip(*sequences, strict=True)))
