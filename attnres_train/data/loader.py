"""Which samples one data-parallel rank gets."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from attnres_train.data.batch import Batch
from attnres_train.data.corpus import Samples
from attnres_train.data.order import sample_at


def rows_of(data_rank: int, data_ranks: int, global_batch: int) -> range:
    """This rank's rows of a global batch."""
    rows = global_batch // data_ranks
    return range(data_rank * rows, (data_rank + 1) * rows)


def training_batches(samples: Samples, seed: int, position: int, global_batch: int, rows: range) -> Iterator[Batch]:
    """Endless, from `position` in the global order. It reads one step ahead, to hide a slow disk."""

    def read(first: int) -> Batch:
        return samples.batch([sample_at(first + row, len(samples), seed) for row in rows])

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, position)
        for first in count(position + global_batch, global_batch):
            ready, upcoming = upcoming, reader.submit(read, first)
            yield ready.result()


def validation_batches(samples: Samples, batches: int, global_batch: int, rows: range) -> list[Batch]:
    """The same samples every time, spread over all that is held out. The last batch may be padded."""
    used = min(len(samples), batches * global_batch)
    return [
        samples.batch([(first + row) * len(samples) // used if first + row < used else None for row in rows])
        for first in range(0, used, global_batch)
    ]
