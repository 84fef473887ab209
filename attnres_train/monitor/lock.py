"""Claims a run folder for one job."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import require
from attnres_train.files.disk import try_to_lock, writing
from attnres_train.monitor.run_folder import identify, require_own_folder

PATIENCE_SECONDS = 10.0  # for a failed job to finish dying, and for a network file system to show a new file


@contextmanager
def claimed(folder: Path, control: Control) -> Iterator[None]:
    """All ranks call this together, and must see the same folder."""
    marker = folder / control.from_rank(0, f".seen-{uuid.uuid4().hex}")
    with ExitStack() as held:
        with control.error_guard(), writing(folder):
            if control.rank == 0:
                require_own_folder(folder)
                folder.mkdir(parents=True, exist_ok=True)
                _lock(held.enter_context((folder / "lock").open("a+")), folder)
                identify(folder)
                marker.touch()
        try:
            with control.error_guard():
                require(
                    _soon(marker.exists),
                    f"Rank {control.rank} on {socket.gethostname()} does not see rank 0's run.dir={folder}. "
                    "Choose a folder on a file system that all nodes share.",
                )
        finally:
            marker.unlink(missing_ok=True)
        yield


def _lock(file: TextIO, folder: Path) -> None:
    is_mine = _soon(lambda: try_to_lock(file))
    file.seek(0)
    require(is_mine, f"run.dir={folder} is in use by {file.read() or 'another job'}. Stop that job, or choose another.")
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.flush()


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds
