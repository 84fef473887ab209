"""Which samples one data-parallel rank gets."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, count, pairwise

import torch

from attnres_train.config.schema import Config
from attnres_train.data.batch import Batch
from attnres_train.data.corpus import Samples, Source
from attnres_train.data.order import sample_at, source_at
from attnres_train.progress import DataPosition


def rows_of(data_rank: int, data_ranks: int, global_batch: int) -> range:
    """This rank's rows of a global batch."""
    rows = global_batch // data_ranks
    return range(data_rank * rows, (data_rank + 1) * rows)


def training_batches(
    sources: Sequence[Source], config: Config, rows: range, step: int, position: DataPosition
) -> Iterator[tuple[Batch, DataPosition]]:
    """Endless, from `step` on, each with the position after it. It reads one step ahead, to hide a slow disk."""

    def read(step: int, position: DataPosition) -> tuple[Batch, DataPosition]:
        draws, after = _draw_step(sources, config, step, position)
        seed = config.run.seed
        own = draws[rows.start : rows.stop]
        return _join(s.samples.read(sample_at(nth, len(s.samples), f"{seed}/{s.key}")) for s, nth in own), after

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, step, position)
        for next_step in count(step + 1):
            batch, position = upcoming.result()
            upcoming = reader.submit(read, next_step, position)
            yield batch, position


def validation_batches(samples: Samples, batches: int, global_batch: int, rows: range) -> list[Batch]:
    """The same samples every time, spread over all that is held out. The last batch may be padded."""
    used = min(len(samples), batches * global_batch)
    return [
        _join(samples.read((first + row) * len(samples) // used if first + row < used else None) for row in rows)
        for first in range(0, used, global_batch)
    ]


def describe_sources(sources: Sequence[Source], config: Config) -> str:
    """With the epochs that the whole run would take of each source."""
    steps = config.train.steps
    firsts = sorted({1, *(phase.first_step for phase in config.data.phases if phase.first_step <= steps)})
    phases = [(stop - first, _shares_at(sources, config, first)) for first, stop in pairwise([*firsts, steps + 1])]
    lines = []
    for number, source in enumerate(sources):
        drawn = config.train.global_batch * sum(length * shares[number] for length, shares in phases)
        lines.append(f"Data: {source.entry}, {len(source.samples):,} samples, {drawn / len(source.samples):.2f} epochs")
    return "\n".join(lines)


def _shares_at(sources: Sequence[Source], config: Config, step: int) -> list[float]:
    weights = config.data.weights_at(step) or [len(source.samples) for source in sources]
    total = sum(weights)
    return [weight / total for weight in weights]


def _draw_step(
    sources: Sequence[Source], config: Config, step: int, position: DataPosition
) -> tuple[list[tuple[Source, int]], DataPosition]:
    """For each row of the global batch, its source and how many samples that has given before."""
    shares, size = _shares_at(sources, config, step), config.train.global_batch
    windows = [[first, last] for first, last in config.data.skip_steps if first == step]
    first_kept = position.samples + size * sum(last - first + 1 for first, last in windows)
    bounds, drawn, draws = list(accumulate(shares)), dict(position.drawn), []
    for sample in range(position.samples, first_kept + size):
        source = sources[source_at(sample, bounds)]
        if sample >= first_kept:
            draws.append((source, drawn.get(source.key, 0)))
        drawn[source.key] = drawn.get(source.key, 0) + 1
    by_key = {source.key: share for source, share in zip(sources, shares, strict=True)}
    return draws, DataPosition(first_kept + size, drawn, by_key, position.skipped + windows)


def _join(sequences: Iterable[Batch]) -> Batch:
    return Batch(*(torch.cat(parts) for parts in zip(*sequences, strict=True)))
