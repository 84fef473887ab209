"""Reading a checkpoint's weights, while its run may go on saving and deleting checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from attnres_parallel.control import Control
from attnres_parallel.errors import InputError, RunError
from attnres_parallel.sharding import Shard
from attnres_train.checkpoint.folder import load
from attnres_train.checkpoint.storage import DamagedCheckpointError
from attnres_train.checkpoint.trained import Trained


def load_weights(origin: str, shards: Sequence[Shard], control: Control) -> Trained:
    """All ranks call this together. Rank 0 chooses now: each saw the run at another time when it started."""
    with control.together():
        newest = Trained.at(origin).path if control.rank == 0 else Path()
    path = control.from_rank(0, newest)
    with reading(path):
        return Trained(path, load(path, shards, lambda manifest: None, control))


@contextmanager
def reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError as error:
        if checkpoint.exists():
            raise InputError(f"{error}. Restore it from a copy, or name an earlier checkpoint.") from None
        raise RunError(
            f"{checkpoint} was deleted while it was being read, as a training run does beyond checkpoint.keep. "
            "Try again, or name a copy of a checkpoint."
        ) from None
