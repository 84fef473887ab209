"""TensorBoard as a second place for the figures. Like W&B's, its failures never stop training."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


class TensorBoard:
    """Writes event files into the run folder. A restart hides what was logged for the steps that it takes again."""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._writer: Any = None
        with self._giving_up_on_failure():
            # Files are named by the second, and two starts may share one.
            suffix = f".{os.getpid()}"
            self._writer = SummaryWriter(
                str(run_dir / "tensorboard"), purge_step=first_step, filename_suffix=suffix, flush_secs=10
            )

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        with self._giving_up_on_failure():
            for name, value in figures.items() if self._writer else ():
                self._writer.add_scalar(name, value, step)

    def finish(self) -> None:
        with self._giving_up_on_failure():
            if self._writer:
                self._writer.close()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer = None
            log.warning(f"TensorBoard failed: {error}. Training goes on, and the run folder has every row.")
