"""Traces of chosen steps, for Perfetto or chrome://tracing."""

import gzip
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile

from attnres_train.schema.config import Config

log = logging.getLogger(__name__)


@contextmanager
def traced(config: Config, step: int, rank: int) -> Iterator[None]:
    with profile(acc_events=True) as trace:
        yield
    path = Path(config.run.dir, "traces", f"step_{step:08d}_rank_{rank:05d}.json.gz")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The profiler only logs a failure to write, so its file is copied to its place from here.
        with tempfile.TemporaryDirectory() as scratch:
            trace.export_chrome_trace(f"{scratch}/trace.json")
            with Path(scratch, "trace.json").open("rb") as plain, gzip.open(path, "wb", compresslevel=1) as packed:
                shutil.copyfileobj(plain, packed)
        log.info(f"Traced step {step} into {path}")
    except OSError as error:  # a trace is not worth a run
        log.warning(f"Cannot write {path}: {error.strerror}. Training goes on.")
