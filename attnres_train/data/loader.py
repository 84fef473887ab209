"""Which samples one data-parallel rank gets."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import torch

from attnres_parallel.runtime.errors import ON_ALL_RANKS
from attnres_train.data.batch import Batch
from attnres_train.data.config import DataConfig
from attnres_train.data.corpus import Samples, Source
from attnres_train.data.order import sample_at, source_at
from attnres_train.data.position import DataPosition

MANY_EPOCHS = 4

log = logging.getLogger(__name__)


def rows_of(data_rank: int, data_ranks: int, global_batch: int) -> range:
    """This rank's rows of a global batch."""
    rows = global_batch // data_ranks
    return range(data_rank * rows, (data_rank + 1) * rows)


@dataclass(frozen=True)
class Loader:
    """Draws each step's samples from the sources, in an order that follows from the seed."""

    sources: Sequence[Source]
    config: DataConfig
    global_batch: int
    seed: int

    def batches(self, rows: range, step: int, position: DataPosition) -> Iterator[tuple[Batch, DataPosition]]:
        """Endless, from `step` on, each with the position after it. It reads one step ahead, to hide a slow disk."""
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self._read, rows, step, position)
            for next_step in count(step + 1):
                batch, position = upcoming.result()
                upcoming = reader.submit(self._read, rows, next_step, position)
                yield batch, position

    def announce(self, steps: int) -> None:
        """Logs the epochs that a run of `steps` takes of each source."""
        firsts = sorted({1, *(phase.first_step for phase in self.config.phases if phase.first_step <= steps)})
        phases = [(stop - first, self._shares_at(first)) for first, stop in pairwise([*firsts, steps + 1])]
        for number, source in enumerate(self.sources):
            epochs = self.global_batch * sum(length * shares[number] for length, shares in phases) / len(source.samples)
            log.info(f"Data: {source.entry}, {len(source.samples):,} samples, {epochs:.2f} epochs")
            if epochs > MANY_EPOCHS:
                log.warning(
                    f"warning: the run repeats {source.entry} {epochs:,.1f} times, and beyond about {MANY_EPOCHS} "
                    "a model gains little from it. Add data, lower its weight, or shorten the run.",
                    extra=ON_ALL_RANKS,
                )

    def _read(self, rows: range, step: int, position: DataPosition) -> tuple[Batch, DataPosition]:
        draws, after = self._draw(step, position)
        own = draws[rows.start : rows.stop]
        return _join(s.samples.read(sample_at(nth, len(s.samples), f"{self.seed}/{s.key}")) for s, nth in own), after

    def _shares_at(self, step: int) -> list[float]:
        weights = self.config.weights_at(step) or [len(source.samples) for source in self.sources]
        total = sum(weights)
        return [weight / total for weight in weights]

    def _draw(self, step: int, position: DataPosition) -> tuple[list[tuple[Source, int]], DataPosition]:
        """For each row of the global batch, its source and how many samples that has given before."""
        shares = self._shares_at(step)
        windows = [[first, last] for first, last in self.config.skip_steps if first == step]
        first_kept = position.samples + self.global_batch * sum(last - first + 1 for first, last in windows)
        bounds = list(accumulate(shares))
        drawn = dict(position.drawn)
        draws = []
        for sample in range(position.samples, first_kept + self.global_batch):
            source = self.sources[source_at(sample, bounds)]
            if sample >= first_kept:
                draws.append((source, drawn.get(source.key, 0)))
            drawn[source.key] = drawn.get(source.key, 0) + 1
        by_key = {source.key: share for source, share in zip(self.sources, shares, strict=True)}
        return draws, DataPosition(first_kept + self.global_batch, drawn, by_key, position.skipped + windows)


def validation_batches(samples: Samples, batches: int, global_batch: int, rows: range) -> list[Batch]:
    """The same samples every time, spread over all that is held out. The last batch may be padded."""
    used = min(len(samples), batches * global_batch)
    return [
        _join(samples.read((first + row) * len(samples) // used if first + row < used else None) for row in rows)
        for first in range(0, used, global_batch)
    ]


def _join(sequences: Iterable[Batch]) -> Batch:
    return Batch(*(torch.cat(parts) for parts in zip(*sequences, strict=True)))
